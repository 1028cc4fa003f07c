"""The step time, against sums done by hand, and the clusters that it is estimated on."""

import paddle
import pytest

from support.commands import passes, refusal, report, rewrite, run
from support.models.parts import features, linear

ROWS, WIDTH = 64, 256
FAST = {"half_tflops": 1e6, "float_tflops": 1e6, "memory_gb_per_s": 1e6, "link_gb_per_s": 1e6}
FAST |= {"network_gb_per_s": 1e6, "latency_us": 0.001, "launch_us": 0.001}


def layers(count):
    def builder():
        hidden = features(WIDTH)
        hidden.stop_gradient = False  # so that every layer costs the same
        for _ in range(count):
            hidden = linear(hidden, WIDTH, bias_attr=False)
        return hidden.mean(), paddle.optimizer.SGD(0.1)

    return builder


ONE, FOUR = layers(1), layers(4)


@pytest.fixture
def timed(model, tmp_path):
    """The costs on a cluster in which only the given figures take any time."""

    def costs(builder, mesh, *specs, **slow):
        lines = [f"{key} = {value}" for key, value in {"devices": 8, "memory": '"1GB"', **FAST, **slow}.items()]
        (tmp_path / "cluster.toml").write_text("\n".join(lines))
        arguments = *(("--mesh", mesh) if mesh else ()), *passes(*specs), "--cluster", tmp_path / "cluster.toml"
        return report("apply", model(builder), *arguments, "--batch", ROWS, "--stat")["costs"]["after"]

    return costs


def test_arithmetic_runs_at_the_rate_of_its_dtype(timed):
    matmuls = 3 * 2 * ROWS * WIDTH**2
    assert timed(ONE, None, float_tflops=0.001)["step_seconds"] == pytest.approx(matmuls / 1e9, rel=0.02)
    half = timed(ONE, None, "amp:level=o2", half_tflops=0.001)
    assert half["step_seconds"] == pytest.approx(matmuls / 1e9, rel=0.02)
    assert half["flop_utilisation"] == pytest.approx(1, rel=0.03)


def test_each_operand_crosses_the_memory_bus_once(timed):
    rows, weight = 4 * ROWS * WIDTH, 4 * WIDTH**2
    moved = (2 * rows + weight) + 2 * rows + (3 * rows + 2 * weight) + 3 * weight  # matmul, mean, gradients, update
    assert timed(ONE, None, memory_gb_per_s=0.001)["step_seconds"] == pytest.approx(moved / 1e6, rel=0.001)


def test_the_host_counts_only_where_it_is_slower_than_the_device(timed):
    alone = timed(FOUR, None, launch_us=1000)
    assert alone["step_seconds"] == pytest.approx(alone["ops"] / 1000, rel=0.001)
    behind_long_kernels = timed(FOUR, None, launch_us=1000, memory_gb_per_s=0.001)
    assert behind_long_kernels["step_parts"]["launch"] == pytest.approx(0.001, rel=0.01)  # the loss's gradient, a 1


@pytest.mark.parametrize(("per_node", "rate"), [(4, 4e6), (2, 1e6)])
def test_an_all_reduce_goes_at_the_rate_of_its_slowest_link_once_an_update(timed, per_node, rate):
    slow = {"link_gb_per_s": 0.004, "network_gb_per_s": 0.001, "latency_us": 1000, "per_node": per_node}
    costs = timed(ONE, "dp=4", "data-parallel", "gradient-merge:steps=3", **slow)
    assert costs["step_parts"]["collectives"] == pytest.approx(6 / 4 * 4 * WIDTH**2 / rate + 6 / 1000)


def test_equal_stages_wait_for_the_bubble(timed):
    costs = timed(FOUR, "pp=4", "pipeline:micro_batches=5", float_tflops=0.001)
    assert costs["step_parts"]["bubble"] / costs["step_seconds"] == pytest.approx(3 / 8, rel=0.02)


def test_every_command_gives_the_time_of_the_whole_job():
    arguments = "--mesh", "pp=2,dp=2", *passes("sharding:stage=2", "pipeline:micro_batches=2")
    job, cluster = rewrite("example:gpt", *arguments), ("--cluster", "4xA100-80GB")
    seconds = pytest.approx(report("apply", "example:gpt", *arguments, *cluster)["costs"]["after"]["step_seconds"])
    assert report("stats", job, *cluster)["step_seconds"] == seconds
    assert report("stats", job, *cluster, "--rank", 3)["step_seconds"] == seconds
    assert report("diff", "example:gpt", job, *cluster)["costs"]["after"]["step_seconds"] == seconds
    assert "step_seconds" not in report("stats", job)
    assert "FLOP utilisation" in run("stats", job, *cluster).stdout
    for output_format in ("terminal", "markdown", "html"):
        assert "time in bubble" in run("diff", "example:gpt", job, *cluster, "--format", output_format).stdout
    assert "has 4 ranks, and 2xT4-16GB has room for 2" in refusal("stats", job, "--cluster", "2xT4")


def test_the_name_of_a_file_is_no_markup(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[old]:smile:.toml").write_text('devices = 1\ndevice = "T4"')
    assert "on [old]:smile:.toml" in run("stats", "example:mlp", "--cluster", "[old]:smile:.toml").stdout


@pytest.mark.parametrize("name", ["8xH100-80GB", "8 x h100", "8\u00d7H100 80gb"])
def test_a_name_may_be_typed_loosely(name):
    assert report("stats", "example:mlp", "--cluster", name)["cluster"] == "8xH100-80GB"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("8xB900", "The known devices are T4-16GB"),
        ("A100-80GB", "such as 64xA100-80GB"),
        ("8xA100", "A100-40GB or A100-80GB"),
        ("0xT4", "devices must be a whole number"),
        ("absent.toml", "absent.toml"),
    ],
)
def test_a_bad_name_is_refused(name, message):
    assert message in refusal("stats", "example:mlp", "--cluster", name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("devices = ", "is not a TOML cluster"),
        ('device = "T4"', "how many devices"),
        ("devices = 8", "must name a device, or give memory, half_tflops"),
        ('devices = 8\ndevice = "T4"\nlink = 3', "It has devices, device, per_node"),
        ('devices = 8\ndevice = "T4"\nmemory = 16', "quoted size"),
        ('devices = 8\ndevice = "T4"\nmemory = "16"', "with its unit"),
        ('devices = "8"\ndevice = "T4"', "without quotes"),
        ('devices = 8\ndevice = "T4"\nlaunch_us = nan', "launch_us must be a number"),
        ('devices = true\ndevice = "T4"', "devices must be a whole number"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "cluster.toml").write_text(text)
    assert message in refusal("stats", "example:mlp", "--cluster", tmp_path / "cluster.toml")

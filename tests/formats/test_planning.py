"""A recipe as `plan` writes it, and a cluster with every key, stay readable. Never write those in `planning/` again."""

from pathlib import Path

from meshpass.costs.cluster import Cluster, cluster_of
from support.commands import manifest_of, report

RECIPE, CLUSTER = (Path(__file__).parent / "planning" / name for name in ("recipe.toml", "cluster.toml"))


def test_the_recipe_gives_its_mesh_its_passes_and_its_batch(tmp_path):
    arguments = "--recipe", RECIPE, "--cluster", CLUSTER, "-o", tmp_path / "job"
    after = report("apply", "example:mlp", *arguments)["costs"]["after"]
    assert (after["mesh"], after["batch"], after["micro_steps"]) == ({"dp": 4}, 2, 3)
    assert after["cluster"] == str(CLUSTER)
    names = [spec.partition(":")[0] for spec in manifest_of(tmp_path / "job")["pipeline"]]
    assert names == ["amp", "sharding", "gradient-merge"]


def test_each_key_of_the_cluster_keeps_its_meaning():
    assert cluster_of(str(CLUSTER)) == Cluster(
        str(CLUSTER),
        devices=4,
        per_node=2,
        memory=30 * 2**30,
        peak_tflops=125,
        half_tflops=90,
        float_tflops=12.5,
        memory_gb_per_s=800,
        link_gb_per_s=110,
        network_gb_per_s=11.5,
        latency_us=8,
        launch_us=20,
        bfloat16=False,
    )

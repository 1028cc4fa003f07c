"""Convolutional models. All have batch norm."""

from paddle import nn
from paddle.vision import models

from support.models.parts import CLASSES, classify, cross_entropy, features, momentum


def convnet():
    x = features(3, 8, 8)
    for _ in range(2):
        x = nn.Conv2D(x.shape[1], 4, 3, padding=1, bias_attr=False)(x)
        x = nn.AvgPool2D(2)(nn.functional.relu(nn.BatchNorm2D(4)(x)))
    return classify(x.flatten(1)), momentum(weight_decay=0.01)


class NarrowResNet(models.ResNet):
    """Paddle's ResNet with a sixteenth of the channels after the stem."""

    def _make_layer(self, block, planes, *arguments, **options):
        return super()._make_layer(block, planes // 16, *arguments, **options)


def resnet18():
    body = NarrowResNet(models.resnet.BasicBlock, depth=18, num_classes=0)
    return classify(body(features(3, 32, 32)).flatten(1)), momentum(1e-3)


def mobilenet_v2():
    network = models.mobilenet_v2(scale=0.1, num_classes=CLASSES)
    network.classifier[0].p = 0.0  # its dropout would make every run differ
    return cross_entropy(network(features(3, 32, 32))), momentum(1e-3)


BUILDERS = [convnet, resnet18, mobilenet_v2]

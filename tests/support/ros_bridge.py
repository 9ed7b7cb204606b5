"""`gotl`, with a stand-in for `tf2_msgs/TFMessage`, which the tests' ROS lacks: its fields as JSON in a string."""

import json

from sensor_msgs.msg import TimeReference

from gotl.bridges import ros2_messages, ros2_values
from gotl.cli.main import main

ros2_values.TRANSFORMS = "sensor_msgs/msg/TimeReference"
codec_of = ros2_messages.codec_of
stand_in = ros2_messages.MessageCodec(
    lambda message: json.loads(message.source),
    lambda value: TimeReference(source=json.dumps(value)),
    ["transforms.*.header.stamp"],
)
ros2_messages.codec_of = lambda name: stand_in if name == ros2_values.TRANSFORMS else codec_of(name)
main()

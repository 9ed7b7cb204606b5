"""A robot in ROS domain 1 and a desk in domain 2. Prints, as JSON, what each heard of the other."""

import array
import json
import math
import time
from collections import defaultdict

import rclpy
from geometry_msgs.msg import PoseStamped, Twist, Vector3
from nav_msgs.msg import Odometry, Path
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import Image, JointState, LaserScan
from std_msgs.msg import Bool, ByteMultiArray, Int32, String, UInt64

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class Graph:
    def __init__(self, domain):
        context = rclpy.Context()
        context.init(domain_id=domain)
        self.node = rclpy.create_node("user", context=context)
        self.executor = SingleThreadedExecutor(context=context)
        self.executor.add_node(self.node)
        self.got = defaultdict(list)

    def listen(self, kind, topic, qos=100):
        self.node.create_subscription(kind, topic, self.got[topic].append, qos)

    def talk(self, kind, topic, qos=100):
        return self.node.create_publisher(kind, topic, qos)


def until(condition, action=lambda: None):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s, (dict(robot.got), dict(desk.got))
        action()
        time.sleep(0.02)
        for graph in (robot, desk) * 10:
            graph.executor.spin_once(0)


robot, desk, found = Graph(1), Graph(2), {}

odom = Odometry(child_frame_id="base")
odom.header.stamp.sec, odom.header.stamp.nanosec = 1_700_000_000, 123_456_789
odom.pose.pose.position.x, odom.pose.covariance[7] = 0.1, 1e-9
messages = {
    "/odom": odom,
    "/robot/joints": JointState(name=["knie", "hüfte"], position=[0.5, math.nan]),
    "/robot/scan": LaserScan(ranges=[0.1, math.inf, -math.inf, math.nan]),
    "/robot/path": Path(poses=[PoseStamped(), PoseStamped()]),
    "/robot/bytes": ByteMultiArray(data=[b"\x00", b"\xff"]),
    "/robot/count": UInt64(data=2**64 - 1),
}
talkers = {}
for topic, message in messages.items():
    qos = qos_profile_sensor_data if topic == "/robot/scan" else 100
    talkers[topic] = robot.talk(type(message), topic, qos)
    desk.listen(type(message), topic, qos)
camera = robot.talk(Image, "/robot/image")
robot.talk(String, "/robot/description", LATCHED).publish(String(data="two wheels"))
desk.talk(Twist, "/cmd_vel", LATCHED).publish(Twist(linear=Vector3(x=9.0)))
robot.listen(Twist, "/cmd_vel")
robot.listen(Bool, "/stop")
speed, stop = desk.talk(Twist, "/cmd_vel", LATCHED), desk.talk(Bool, "/stop")
both = {graph: graph.talk(Int32, "/both") for graph in (robot, desk)}
for graph in both:
    graph.listen(Int32, "/both")


def publish_all():
    for topic, message in messages.items():
        talkers[topic].publish(message)


def stir():
    """A value that never changes is published once, perhaps before the desk has found the bridge."""
    for topic, message in messages.items():
        if not desk.got[topic]:
            talkers[topic].publish(type(message)())
    time.sleep(0.05)
    publish_all()


until(lambda: all(desk.got[topic] for topic in messages), stir)
settled_s = time.monotonic() + 0.7
until(lambda: time.monotonic() > settled_s, publish_all)
found["changed"] = [
    topic for topic, message in messages.items() if repr(desk.got[topic][-1]) != repr(message)
]
found["reliability"] = {
    topic: desk.node.get_publishers_info_by_topic(topic)[0].qos_profile.reliability.name
    for topic in ("/odom", "/robot/scan")
}

until(lambda: camera.get_subscription_count())
image = Image(data=array.array("B", bytes(100_000)))
until(lambda: not camera.get_subscription_count(), lambda: camera.publish(image))

# Only the stamps move, and then the robot does.
path, before = messages["/robot/path"], {topic: len(desk.got[topic]) for topic in ("/odom", "/robot/path")}
for second in range(1, 31):
    odom.header.stamp.sec = path.poses[1].header.stamp.sec = second
    publish_all()
    time.sleep(0.02)
odom.pose.pose.position.x = path.poses[0].pose.position.x = 5.0
until(lambda: desk.got["/odom"][-1] == odom and desk.got["/robot/path"][-1] == path, publish_all)
found["sent for stamps"] = {topic: len(desk.got[topic]) - count - 1 for topic, count in before.items()}

until(lambda: desk.node.count_publishers("/robot/description"))
desk.listen(String, "/robot/description", LATCHED)
until(lambda: desk.got["/robot/description"])
found["latched"] = desk.got["/robot/description"][0].data

until(lambda: len(robot.got["/cmd_vel"]) >= 10, lambda: speed.publish(Twist(linear=Vector3(x=0.5))))
found["speeds"] = sorted({each.linear.x for each in robot.got["/cmd_vel"]})
until(lambda: stop.get_subscription_count())
time.sleep(0.1)
for value in (True, True, False):
    stop.publish(Bool(data=value))
until(lambda: len(robot.got["/stop"]) >= 3)
found["stops"] = [each.data for each in robot.got["/stop"]]

until(lambda: all(talker.get_subscription_count() == 2 for talker in both.values()))
for number, graph in enumerate((robot, desk, robot, desk), 1):
    both[graph].publish(Int32(data=number))
    until(lambda number=number: all(each.got["/both"][-1:] == [Int32(data=number)] for each in both))
found["both"] = [[each.data for each in graph.got["/both"]] for graph in both]

desk.listen(String, "/gotl/stale", LATCHED)
print(json.dumps(found), flush=True)
until(lambda: desk.got["/gotl/stale"] and "/robot/description" in desk.got["/gotl/stale"][-1].data)
print(desk.got["/gotl/stale"][-1].data, flush=True)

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
from sensor_msgs.msg import Image, JointState, LaserScan, TimeReference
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

    def listen(self, kind, topic, qos=100, name=None):
        self.node.create_subscription(kind, topic, self.got[name or topic].append, qos)

    def talk(self, kind, topic, qos=100):
        return self.node.create_publisher(kind, topic, qos)


def until(condition, action=lambda: None):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s, [
            {name: len(got) for name, got in each.got.items()} for each in (robot, desk)
        ]
        action()
        time.sleep(0.02)
        for graph in (robot, desk) * 10:
            graph.executor.spin_once(0)


def linger(seconds, action=lambda: None):
    end_s = time.monotonic() + seconds
    until(lambda: time.monotonic() > end_s, action)


def transforms(second, **x_of):
    """See ros_bridge.py."""
    frames = [
        {"header": {"stamp": {"sec": second}}, "child_frame_id": name, "x": x} for name, x in x_of.items()
    ]
    return TimeReference(source=json.dumps({"transforms": frames}))


def frames_in(messages):
    heard = [each for message in messages for each in json.loads(message.source)["transforms"]]
    return [(each["child_frame_id"], each["header"]["stamp"]["sec"], each["x"]) for each in heard]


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
for frame in ("camera", "laser"):
    robot.talk(TimeReference, "/tf_static", LATCHED).publish(transforms(1, **{frame: 0.5}))
once, ended = robot.talk(Int32, "/robot/once"), robot.talk(Int32, "/robot/ended")
wheels, arm = robot.talk(TimeReference, "/tf"), robot.talk(TimeReference, "/tf")
for kind, topic in ((Int32, "/robot/once"), (Int32, "/robot/ended"), (TimeReference, "/tf")):
    desk.listen(kind, topic)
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


until(lambda: all(desk.got[topic] for topic in messages), publish_all)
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

# Only the stamps move, and then the robot does. A send before that tells the far end of the topics' rhythm.
linger(0.5, publish_all)
path = messages["/robot/path"]
for second in range(1, 31):
    odom.header.stamp.sec = path.poses[1].header.stamp.sec = second
    publish_all()
    time.sleep(0.02)
odom.pose.pose.position.x = path.poses[0].pose.position.x = 5.0
until(lambda: desk.got["/odom"][-1] == odom and desk.got["/robot/path"][-1] == path, publish_all)
stamps = {each.header.stamp.sec for each in desk.got["/odom"]}
stamps |= {each.poses[1].header.stamp.sec for each in desk.got["/robot/path"]}
found["sent for stamps"] = sorted(stamps & set(range(1, 30)))

until(lambda: all(talker.get_subscription_count() for talker in (once, ended, wheels, arm)), publish_all)
linger(0.2, publish_all)
once.publish(Int32(data=1))
linger(0.5, lambda: publish_all() or ended.publish(Int32(data=2)))
until(lambda: desk.got["/robot/once"] and desk.got["/robot/ended"], publish_all)

# The base moves and the hand rests, and then both rest.
for second in range(1, 11):
    wheels.publish(transforms(second, base=float(second)))
    arm.publish(transforms(second, hand=0.25))
    linger(0.03, publish_all)


def rest():
    publish_all()
    wheels.publish(transforms(11, base=11.0))
    arm.publish(transforms(11, hand=0.25))


until(lambda: ("base", 11, 11.0) in frames_in(desk.got["/tf"]), rest)
found["the hand's stamp moves on"] = (
    max(sec for name, sec, _ in frames_in(desk.got["/tf"]) if name == "hand") > 5
)
until(lambda: desk.node.count_publishers("/tf_static"), rest)
desk.listen(TimeReference, "/tf_static", LATCHED)
until(lambda: len(set(frames_in(desk.got["/tf_static"]))) == 2, rest)
found["static"] = frames_in(desk.got["/tf_static"][-1:])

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
until(lambda: desk.got["/gotl/stale"] and "/robot/ended" in desk.got["/gotl/stale"][-1].data, rest)
late = {
    "/odom": Odometry,
    "/robot/scan": LaserScan,
    "/tf": TimeReference,
    "/robot/once": Int32,
    "/robot/ended": Int32,
}
for topic, kind in late.items():
    desk.listen(kind, topic, qos_profile_sensor_data, f"late {topic}")
robot.listen(Twist, "/cmd_vel", name="late /cmd_vel")
until(lambda: all(desk.got[f"late {topic}"] for topic in ("/odom", "/robot/scan", "/tf")), rest)
linger(1, rest)
found["late"] = [name for name, got in (desk.got | robot.got).items() if got and name.startswith("late")]
found["late frames"] = [(name, x) for name, _, x in frames_in(desk.got["late /tf"][:1])]
print(json.dumps(found), flush=True)

# The desk's bridge is restarted, and its daemon greets the new one with every topic's last value.
bridges = {each.node_name for each in desk.node.get_publishers_info_by_topic("/odom")}
until(lambda: {each.node_name for each in desk.node.get_publishers_info_by_topic("/odom")} - bridges, rest)
desk.got["/odom"].clear()
until(lambda: desk.got["/odom"], rest)
linger(0.5, rest)
print(
    json.dumps([len(desk.got[name]) for name in ("/robot/once", "late /robot/once", "late /robot/ended")]),
    flush=True,
)
until(lambda: "app_gone" in json.loads(desk.got["/gotl/stale"][-1].data).get("/robot/description", ""))
print(desk.got["/gotl/stale"][-1].data, flush=True)

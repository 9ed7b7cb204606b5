"""MQTT and ROS 2 at either end of a link. Each bridge is a process of its own, on the public client."""

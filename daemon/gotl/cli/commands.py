"""Every command, by name. The modules are named as text so that only the one that runs is imported."""

_CLI = "gotl.cli."
_MODELS = "gotl_models.commands."

# Command: (module:function, one line for the list in --help).
COMMANDS: dict[str, tuple[str, str]] = {
    "demo": (_MODELS + "demo:demo", "Run control loops through real daemons and an emulated radio."),
    "preview": (_MODELS + "preview:preview", "See what gotl would save on your own recording."),
    "keygen": (_CLI + "keygen:keygen", "Write a new key file."),
    "sensor": (_CLI + "daemons:sensor", "Run the daemon beside a sensor."),
    "receiver": (_CLI + "daemons:receiver", "Run the daemon beside the controllers."),
    "status": (_CLI + "status:status", "Say whether a daemon's loops are healthy, and if not why."),
    "top": (_CLI + "top:top", "Watch a daemon's link and loops, live."),
    "reload": (_CLI + "reload:reload", "Have a daemon read its settings and keys again, and wait for it."),
    "doctor": (_CLI + "doctor:doctor", "Check port, key, peer and broker, and say what to do."),
    "config check": (_CLI + "config:check", "Print the settings that a daemon would use."),
    "bridge mqtt": (_CLI + "bridge:mqtt", "Mirror MQTT topics over the link."),
    "bridge ros2": (_CLI + "bridge:ros2", "Mirror ROS 2 topics over the link."),
    "probe": (_MODELS + "probe:probe", "Measure a link with synthetic traffic and write traces."),
    "radio": (_MODELS + "radio:radio", "Emulate a shared radio channel in real time."),
    "traces import": (_MODELS + "traces:import_", "Read recordings into the trace table."),
    "network fit": (_MODELS + "network:fit", "Fit a radio or an IP link to traces or a ping log."),
    "network replay": (_MODELS + "network:replay", "Send a table's admit pattern through a network."),
    "simulate": (_MODELS + "simulate:simulate", "Compare policies on your plant, in virtual time."),
    "train": (_MODELS + "train:train", "Train a Q-network from traces."),
    "trainer": (_MODELS + "trainer:trainer", "Run the service that collects traces and offers models."),
    "model list": (_MODELS + "registry:list_", "List the trainer's models and what each sensor runs."),
    "model show": (_MODELS + "registry:show", "Print a model's card."),
    "model promote": (_MODELS + "registry:promote", "Roll a model out, to a canary first."),
    "model rollback": (_MODELS + "registry:rollback", "Return the fleet to the previous model."),
    "model import": (_MODELS + "model_import:import_", "Convert the GO RL TL authors' weights to ONNX."),
    "model compress": (_MODELS + "compress:compress", "Shrink a model and measure what that costs."),
    "model advise": (_MODELS + "compress:advise", "Recommend a policy for a chip or a RAM budget."),
    "model export": (_MODELS + "model_export:export", "Write a model as dependency-free C."),
    "codebook learn": (_MODELS + "codebook:learn", "Learn a few-bit codebook for a task."),
    "codebook eval": (_MODELS + "codebook:evaluate", "Score a codebook."),
    "bench control": (_MODELS + "bench_control:control", "Control error of every policy, side by side."),
    "bench links": (
        _MODELS + "bench_links:links",
        "gotl beside Mosquitto and Zenoh on slow and lossy links.",
    ),
    "bench latency": (_MODELS + "bench_latency:latency", "The daemons' overhead, beside their peers."),
    "bench throughput": (_MODELS + "bench_throughput:throughput", "Samples a second, beside Mosquitto."),
    "bench cost": (_MODELS + "bench_cost:cost", "A sensor daemon's CPU time for a sample, and at rest."),
    "bench bridge": (_MODELS + "bench_bridge:bridge", "The MQTT bridge's delay and CPU, broker to broker."),
    "bench ingest": (_MODELS + "bench_ingest:ingest", "What it costs a trainer to take in a large fleet."),
    "bench codebook": (_MODELS + "bench_codebook:codebook", "Return of every codebook, side by side."),
}

GROUPS = {
    "config": "Check daemon settings.",
    "bridge": "Connect MQTT or ROS 2 to a daemon.",
    "traces": "Work with recorded traces.",
    "network": "Fit and replay models of a network.",
    "model": "Inspect, convert and roll out models.",
    "codebook": "Learn and score few-bit codebooks.",
    "bench": "Measure gotl against its rivals.",
}

"""The bridge image on emulated CC2538s that share a radio medium, each with its UART on a pty."""

import os
import subprocess
import time
from pathlib import Path

from support.programs import need

_HINT = "micromamba create -p DIR -c conda-forge renode-cli, then set GOTL_RENODE=DIR/bin/renode"
_NODE = '''
mach create "{name}"
machine LoadPlatformDescription @{folder}/board.repl
connector Connect sysbus.radio air
air SetPosition sysbus.radio {x} 0 0
emulation CreateUartPtyTerminal "pty_{name}" "{folder}/{name}" true
connector Connect sysbus.uart0 pty_{name}
macro reset
"""
    sysbus WriteDoubleWord 0x00280028 {serial_number}
    sysbus WriteDoubleWord 0x0028002C 0x00124B00
    sysbus LoadBinary @{image} 0x00200000
    cpu VectorTableOffset 0x00200000
"""
runMacro $reset
mach clear
'''


class Renode:
    """`positions` gives each node's name and its place on a line."""

    def __init__(self, image, folder, positions):
        program = Path(need(os.environ.get("GOTL_RENODE", "renode"), _HINT)).resolve()
        prefix = program.parents[1]
        self._folder = folder
        self._log = folder / "renode.log"
        self._commands = 0
        chip = prefix / "share/renode-cli/platforms/cpus/cc2538.repl"
        # Renode's own description runs SysTick at 1 MHz, not at the core clock.
        (folder / "board.repl").write_text(f'using "{chip}"\n\nnvic:\n    systickFrequency: 32000000\n')
        nodes = [
            _NODE.format(name=name, x=x, serial_number=number, folder=folder, image=image)
            for number, (name, x) in enumerate(positions.items(), 1)
        ]
        script = folder / "nodes.resc"
        script.write_text('emulation CreateIEEE802_15_4Medium "air"\n' + "".join(nodes) + "start\n")
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "CONDA_PREFIX": str(prefix),
            "DOTNET_ROOT": str(prefix / "lib/dotnet"),
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [program, "--disable-gui", "--console", "--plain", script],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                text=True,
                env=environment,
            )

    def url(self, node):
        return f"serial://{self._folder}/{node}"

    def log(self):
        return self._log.read_text(errors="replace")

    def command(self, node, line):
        """Run a monitor command on a node, and return what it printed."""
        self._commands += 1
        begun, ended = self._commands * 2 + 0xABC000, self._commands * 2 + 0xABC001
        # Asked for in decimal and printed in hexadecimal, so that the echo of the request does not match.
        mark = "python \"print '%x' % {}\"".format
        print(f'mach set "{node}"', mark(begun), line, mark(ended), sep="\n", file=self._process.stdin)
        self._process.stdin.flush()
        deadline = time.monotonic() + 120
        while f"{ended:x}" not in (log := self.log()):
            assert self._process.poll() is None and time.monotonic() < deadline, log[-2000:]
            time.sleep(0.02)
        output = log.partition(f"{begun:x}")[2].partition(f"{ended:x}")[0]
        assert "error executing" not in output, output
        return output

    def close(self):
        self._process.kill()
        self._process.communicate()

"""How the backend says no."""


class Unsupported(Exception):
    """The node cannot be lowered. The partitioner turns this into a refusal."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.advice = advice


class NeedsStaticSize(Unsupported):
    """XNNPACK's nodes cannot express this on a dynamic axis. The emitter adds which axes are dynamic."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, "Export that axis with a fixed size.")

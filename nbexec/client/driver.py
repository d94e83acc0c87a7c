from nbexec.client.handle import NEVER, Driver, Refresh

__all__ = ["NEVER", "Driver", "Refresh"]

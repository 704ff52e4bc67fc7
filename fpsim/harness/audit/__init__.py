"""What a quantized checkpoint is, and what is wrong with it."""

from fpsim.harness.audit.auditor import Auditor
from fpsim.harness.audit.conclusion import Audit, conclude
from fpsim.harness.audit.evidence import Evidence

__all__ = ["Audit", "Auditor", "Evidence", "conclude"]

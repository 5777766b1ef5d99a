"""Importing this registers rulebound's torch operators, which an exported program or an AOTInductor package needs."""

import rulebound.logic.encoding.thermometer
import rulebound.logic.kernels.cpu.operator
import rulebound.projection.export.operator  # noqa: F401

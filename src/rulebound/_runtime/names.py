"""Names and comments that are safe in C and in Verilog."""

import json
import re
from pathlib import Path

from rulebound._runtime.files import PathLike
from rulebound.errors import ModelError

_MAX_LENGTH = 48  # With its suffixes, a C name then stays within the 63 characters that compilers must tell apart.

# Of Verilog and SystemVerilog (IEEE 1800-2017), and what Icarus adds. In C the name is only ever a prefix.
_KEYWORDS = """
accept_on alias always always_comb always_ff always_latch and assert assign assume automatic before begin bind bins
binsof bit bool break buf bufif0 bufif1 byte case casex casez cell chandle checker class clocking cmos config const
constraint context continue cover covergroup coverpoint cross deassign default defparam design disable dist do edge
else end endcase endchecker endclass endclocking endconfig endfunction endgenerate endgroup endinterface endmodule
endpackage endprimitive endprogram endproperty endsequence endspecify endtable endtask enum event eventually expect
export extends extern final first_match for force foreach forever fork forkjoin function generate genvar global highz0
highz1 if iff ifnone ignore_bins illegal_bins implements implies import incdir include initial inout input inside
instance int integer interconnect interface intersect join join_any join_none large let liblist library local
localparam logic longint macromodule matches medium modport module nand negedge nettype new nexttime nmos nor
noshowcancelled not notif0 notif1 null or output package packed parameter pmos posedge primitive priority program
property protected pull0 pull1 pulldown pullup pulsestyle_ondetect pulsestyle_onevent pure rand randc randcase
randsequence rcmos real realtime ref reg reject_on release repeat restrict return rnmos rpmos rtran rtranif0 rtranif1
s_always s_eventually s_nexttime s_until s_until_with scalared sequence shortint shortreal showcancelled signed small
soft solve specify specparam static string strong strong0 strong1 struct super supply0 supply1 sync_accept_on
sync_reject_on table tagged task this throughout time timeprecision timeunit tran tranif0 tranif1 tri tri0 tri1 triand
trior trireg type typedef union unique unique0 unsigned until until_with untyped use uwire var vectored virtual void
wait wait_order wand weak weak0 weak1 while wildcard wire with within wone wor wreal xnor xor
"""

# What could end a comment, start one, form a trigraph or call a macro.
_ESCAPES = {"*/": "*\\u002f", "/*": "/\\u002a", "??": "?\\u003f", "`": "\\u0060"}


def quoted(value: object) -> str:
    """JSON on one line of ASCII, which is safe in any comment."""
    text = json.dumps(value)
    for danger, escape in _ESCAPES.items():
        text = text.replace(danger, escape)
    return text


def _is_safe(name: object) -> bool:
    pattern = rf"[A-Za-z][A-Za-z0-9_]{{0,{_MAX_LENGTH - 1}}}"
    return isinstance(name, str) and bool(re.fullmatch(pattern, name)) and name not in _KEYWORDS.split()


def export_name(name: str | None, path: PathLike, kind: str = "circuit") -> str:
    """The given name, which must be safe, or else a safe one made from the file's name, and if need be `kind`."""
    if name is None:
        stem = "_".join(re.findall("[A-Za-z0-9]+", Path(path).stem))
        return stem if _is_safe(stem) else f"{kind}_{stem}"[:_MAX_LENGTH].rstrip("_")
    if not _is_safe(name):
        raise ModelError(
            f"The name {name!r} is not safe in C and Verilog. Use up to {_MAX_LENGTH} letters, digits and underscores, "
            "start with a letter, and avoid Verilog's keywords."
        )
    return name

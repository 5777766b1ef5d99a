"""How a torch operator is told which model it is for: by a number, since it can take no Python object."""

import secrets
import weakref
from typing import Any

# A ticket's last bits: whether to warn of unproved answers, and whether the float64 parameters were Python's numbers.
WARN, PLAIN, FLAG_BITS = 1, 2, 2
_traced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Ticket(int):
    """An operator's static argument, which holds a projector or a model.

    Eager calls pass it as it is, so a backward pass can outlive the layer. Torch's dispatcher keeps only its number,
    which is random, since torch caches graphs on disk by their arguments.
    """

    subject: Any

    @staticmethod
    def of(subject: Any, flags: int) -> "Ticket":
        if (serial := _serials.get(subject)) is None:
            serial = _serials[subject] = secrets.randbits(60)
            _traced[serial] = subject
        ticket = Ticket(serial << FLAG_BITS | flags)
        ticket.subject = subject
        return ticket


def subject_of(ticket: int) -> Any:
    return ticket.subject if type(ticket) is Ticket else _traced[int(ticket) >> FLAG_BITS]

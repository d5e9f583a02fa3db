"""JSON Schema's formats as patterns, for strings that are not written as JSON. llguidance has its own for JSON."""

_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:[0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = f"{_CLOCK}:[0-5][0-9](?:[.][0-9]+)?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_YEARS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = f"{_LABEL}(?:[.]{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_IN_URI = f"(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(least: int, most: int) -> str:
    some = f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return some + ("?" if least == 0 < most else "")


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_YEARS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": f"{_ATOM}(?:[.]{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": f"{_BYTE}(?:[.]{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(count, count)}::{_groups(0, 7 - count)}" for count in range(8))]),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}(?:#{_IN_URI})?",
    "uuid": "-".join(f"{_HEX}{{{count}}}" for count in (8, 4, 4, 4, 12)),
}

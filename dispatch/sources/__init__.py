"""Loading tables from folders and from table servers."""

from tuning_tables.catalog import is_url

from ..settings import Settings


def is_switched_off(settings: Settings) -> bool:
    """Return whether the fleet's switch is off: as the `switch` option says, or else as any table server says."""
    if settings.switch or settings.disable or not (urls := list(filter(is_url, settings.tables))):
        return settings.switch == "off"
    from .switch import server_says_off

    return any(server_says_off(url, settings) for url in urls)

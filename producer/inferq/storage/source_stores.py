"""Finds the store in which an `s3://` source lies."""

from inferq.storage.s3 import Storage


class SourceStores:
    """The deployment's `own`, unless INFERQ_SOURCE_STORES names another for the source's prefix."""

    def __init__(self, own: Storage) -> None:
        self.own = own
        self._others: dict[str, Storage] = {}

    def of(self, uri: str) -> Storage:
        named = self.own.settings.source_stores
        fitting = [prefix for prefix in named if f"{uri}/".startswith(prefix.rstrip("/") + "/")]
        if not fitting:
            return self.own
        if (prefix := max(fitting, key=len)) not in self._others:
            self._others[prefix] = type(self.own)(self.own.settings, self.own.patience, named[prefix])
        return self._others[prefix]

    def where(self, uri: str) -> str:
        """The end of a sentence that says that there is no such source."""
        storage = self.of(uri)
        if storage is not self.own:
            return f"in {storage.place}."
        return f"in {storage.place}, the deployment's own store. If it lies in another, set INFERQ_SOURCE_STORES."

    def close(self) -> None:
        for storage in self._others.values():
            storage.close()

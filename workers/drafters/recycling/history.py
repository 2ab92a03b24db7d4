"""What is kept between requests. Each scope has its own, so none can learn another's text."""

from collections import OrderedDict

from workers.drafters.recycling.options import RecyclingOptions
from workers.drafters.recycling.stores import SuccessorTable, TextIndex

_TABLE_SHARE, _CORPUS_SHARE = 1 / 8, 1 / 4  # of all the memory, the most for one scope
_OVERHEAD_BYTES = 8192  # for a scope's name and its Python objects


class Scope:
    def __init__(self, memory: int, keeps_replies: bool) -> None:
        self.table = SuccessorTable(int(_TABLE_SHARE * memory))
        self.corpus = TextIndex(int(_CORPUS_SHARE * memory) * keeps_replies)

    @property
    def size(self) -> int:
        return self.table.array.nbytes + self.corpus.array.nbytes + _OVERHEAD_BYTES


class History:
    """Only when all scopes together outgrow the memory does one affect another: the one that has
    been idle longest is then dropped whole, whatever it holds."""

    def __init__(self, options: RecyclingOptions, keeps_replies: bool) -> None:
        self.size = 0  # in bytes
        self._memory, self._keeps_replies = options.history_mib << 20, keeps_replies
        self._scopes: OrderedDict[str, Scope] = OrderedDict()  # the longest idle first
        self._empty = Scope(0, False)

    def read(self, name: str) -> Scope:
        return self._scopes.get(name, self._empty)

    def reserve(self, name: str, rows: int = 0, tokens: int = 0) -> Scope:
        """Returns the scope, with room for that many rows in its table and tokens in its corpus."""
        if not self._memory:
            return self._empty
        if scope := self._scopes.get(name):
            self._scopes.move_to_end(name)
            self.size -= scope.size
        else:
            scope = self._scopes[name] = Scope(self._memory, self._keeps_replies)
        scope.table.reserve(rows)
        scope.corpus.reserve(tokens)
        self.size += scope.size
        while self.size > self._memory:
            self.size -= self._scopes.popitem(last=False)[1].size
        return scope

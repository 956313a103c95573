"""Tells the tools that change something from those that only read.

The first of these that says anything decides: the `side_effects` setting, the MCP server's annotations, the HTTP
method, the tool's name, and its description. The effect is unknown if none says anything, or if the description
contradicts a name that can be read in two ways, such as `exchange_rate`.
"""

import enum
import re
from typing import NamedTuple

from playhead.analysis.linking.tool_traffic import normalize_name

_NAME_CHARS = 128
_DESCRIPTION_CHARS = 200  # a description says at its start what the tool does
_DESCRIPTION_WORDS = 6

_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_CHANGING_METHODS = ("PUT", "PATCH", "DELETE")  # POST is missing, since searches use it too


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each list has English, then Spanish and Portuguese, French, Italian, German and Russian.
_READING_VERBS = _words("""
    get list search find lookup look fetch read retrieve query view show describe check inspect browse count calculate
    calc compute think estimate preview validate verify compare convert parse summarize translate analyze grep glob ls
    display peek examine locate scan tell
    buscar busca obtener obtiene obter consultar consulta listar leer ler calcular calcula
    chercher cherche rechercher obtenir lire lister consulter calculer cerca cercare ottieni leggi
    suche suchen sucht lesen liest abrufen holen finden anzeigen berechnen найти получить поиск показать
""")
_CHANGING_VERBS = _words("""
    create add insert update edit modify set put patch replace write save delete remove drop clear reset cancel send
    submit publish pay buy sell reserve apply assign approve reject confirm move rename upload deploy restart install
    push merge enable disable grant revoke register subscribe unsubscribe append upsert execute exec notify invite
    withdraw reschedule checkout deduct reimburse erase purge destroy wipe truncate terminate suspend activate
    deactivate dispatch enroll renew rebook amend alter adjust overwrite persist provision allocate escalate restore
    revert reboot unlink unassign settle redeem remit
    crear crea criar actualizar actualiza atualizar modificar modifica eliminar elimina borrar excluir cancelar cancela
    enviar envía envia pagar paga reservar guardar salvar comprar cobrar reembolsar
    créer creer crée modifier modifie supprimer supprime annuler annule envoyer envoie payer réserver reserver ajouter
    aggiorna cancella invia prenota erstellen erstellt ändern ändert löschen löscht loeschen stornieren storniert senden
    sendet buchen bucht bezahlen speichern создать создаёт изменить удалить отменить отправить оплатить
""")
# These are nouns too, so they count only at the start, and `order_status` still reads.
_CHANGING_NOUNS = _words("""
    book order charge refund transfer return exchange issue schedule post email message reply comment change place
    purchase store record mark close commit run start stop archive deposit upgrade downgrade lock unlock forward
    debit ship ban rent void toggle trigger launch
""")
# At the start of a name, these are mostly nouns, as in `credit_score`. A description starts with a verb.
_CHANGING_FIRST_WORDS = _CHANGING_NOUNS | _words("bill credit release block hold sign tag label log switch")
_READING_NOUNS = _words("status details detail info history policy availability options balance summary quote")
_VAGUE_VERBS = _words("check convert verify validate")  # `convert_lead` and `verify_user` may change something
# A description may say outright what the tool does.
_SAYS_IT_READS = re.compile(
    r"(?:^|[.(;] ?)read[- ]only\b|\bno side[- ]effects|\bchanges nothing|(?:not|n't|never) (?:change|modify)s? anything"
)
_SAYS_IT_CHANGES = re.compile(r"\birreversibl|\bcan(?:not|'t) be undone|\bpermanently|\bhas side[- ]effects")
# A tool that runs whatever it is given changes something in one call, and only looks around in the next.
_RUNS_ANYTHING = re.compile(
    r"_(?:bash|shell|powershell|terminal)(?:_|$)|_(?:run|exec|execute)_(?:command|cmd|code|python|script|sql|query)$"
)
_AGENTS_OWN_NOTES = ("_todo_write", "_todowrite", "_write_todos", "_update_plan", "_update_todo_list")
_AND = _words("and or")
# These languages put no spaces between words.
_UNSPACED_VERB = re.compile(
    "(?P<reads>查询|查詢|获取|獲取|搜索|查找|读取|列出|查看|计算|検索|取得|照会|조회|검색)"
    "|创建|建立|新增|添加|更新|修改|删除|刪除|取消|发送|發送|支付|预订|預訂|提交|退款|保存|下单"
    "|作成|追加|変更|削除|送信|支払|予約(?:する|します)|생성|수정|삭제|취소|전송|결제"
)


class Effect(enum.Enum):
    """What a call does to the world outside the agent."""

    CHANGES = enum.auto()
    UNKNOWN = enum.auto()
    READS = enum.auto()


class ToolClues(NamedTuple):
    """What is known about a tool, apart from its name."""

    side_effects: bool | None = None  # the user's setting
    is_read_only: bool | None = None  # according to its MCP server
    method: str | None = None  # of its HTTP traffic
    description: str | None = None

    def completed_by(self, other: "ToolClues") -> "ToolClues":
        """Fill in what is unknown here from other clues."""
        known = {name: value for name, value in self._asdict().items() if value is not None}
        return other._replace(**known)


def find_effect(name: str, clues: ToolClues) -> Effect:
    """Decide whether a tool changes something."""
    if clues.side_effects is not None:
        return Effect.CHANGES if clues.side_effects else Effect.READS
    if clues.is_read_only is not None:
        return Effect.READS if clues.is_read_only else Effect.CHANGES
    if clues.method in _READING_METHODS:
        return Effect.READS
    if clues.method in _CHANGING_METHODS:
        return Effect.CHANGES

    own_name = name[:_NAME_CHARS].rpartition("__")[2]  # an MCP tool is named as in mcp__files__write_file
    by_name = _read_name(own_name)
    by_description = _read_description(clues.description or "")
    if by_name and by_description and by_name is not by_description and _is_vague(own_name):
        return Effect.UNKNOWN
    if effect := by_name or by_description:
        return effect
    return Effect.CHANGES if clues.method == "POST" else Effect.UNKNOWN


def _is_vague(name: str) -> bool:
    """Whether a name starts with a word that need not say what the tool does."""
    first_word = normalize_name(name).split("_")[1]
    if first_word == "return":  # "Returns an item" does not contradict it
        return False
    return first_word in _CHANGING_NOUNS or first_word in _VAGUE_VERBS


def _read_name(own_name: str) -> Effect | None:
    normalized = normalize_name(own_name)
    if _RUNS_ANYTHING.search(normalized):
        return Effect.UNKNOWN
    if normalized in _AGENTS_OWN_NOTES:
        return Effect.READS
    words = normalized.split("_")[1:]
    if words[:2] in (["check", "in"], ["check", "out"]):
        return Effect.CHANGES
    if words[0] in _READING_VERBS and _AND.isdisjoint(words):  # `get_or_create` may change something
        return Effect.READS
    if not _CHANGING_VERBS.isdisjoint(words) and words[-1] not in _READING_NOUNS:
        return Effect.CHANGES
    if not _READING_VERBS.isdisjoint(words):
        return Effect.READS
    if words[0] in _CHANGING_VERBS:
        return Effect.CHANGES
    if words[-1] in _READING_NOUNS:
        return Effect.READS
    if words[0] in _CHANGING_NOUNS:
        return Effect.CHANGES
    return _read_unspaced(own_name)


def _read_description(description: str) -> Effect | None:
    """Go by the first verb, as in "Cancels an order" or "Use this tool to look up a user"."""
    start = description[:_DESCRIPTION_CHARS].casefold()
    if _SAYS_IT_READS.search(start):
        return Effect.READS
    if _SAYS_IT_CHANGES.search(start):
        return Effect.CHANGES
    words = re.findall(r"[^\W\d_]+", start)[:_DESCRIPTION_WORDS]
    for position, word in enumerate(words):
        forms = {word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ies$", "y", word)}
        is_verb = position == 0 or words[position - 1] in ("to", "tool")
        if forms & _READING_VERBS or (is_verb and word in ("returns", "gives", "provides", "reports")):
            return Effect.READS
        if is_verb and word == "return":  # it may return a value, or a parcel
            return None
        if forms & _CHANGING_VERBS or (is_verb and forms & _CHANGING_FIRST_WORDS):
            return Effect.CHANGES
    return _read_unspaced(start)


def _read_unspaced(text: str) -> Effect | None:
    verb = _UNSPACED_VERB.search(text)
    if not verb:
        return None
    return Effect.READS if verb["reads"] else Effect.CHANGES

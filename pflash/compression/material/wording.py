"""What the words of a request say about the lines and rows that it needs.

The lists here can only add to what the judge asks for: a request that they do not understand gets all the rows.
"""

import re
import unicodedata

from pflash.compression.views.lazy import lazy

UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Lao, kana, Chinese characters and Hangul

_MARKS = re.compile("[\u0300-\u036f]")
_WORD = re.compile(rf"[{UNSPACED}]+|[^\W_{UNSPACED}]+")
_TERM = re.compile(rf"[{UNSPACED}]+|[^\W{UNSPACED}]+(?:[./:@-]+[^\W{UNSPACED}]+)*")
_IS_UNSPACED = re.compile(f"[{UNSPACED}]")


def _any_of(words: str) -> re.Pattern[str]:
    """For plain words with one space between them, which an underscore stands for."""
    whole = "|".join(word for word in words.split() if not _IS_UNSPACED.search(word)).replace("_", " ")
    return re.compile("|".join([rf"\b(?:{whole})\b", *filter(_IS_UNSPACED.search, words.split())]))


_ASKS_FOR_A_VALUE = _any_of(r"""
    wh(?:at|ich|en|ere|o|om|ose) how_(?:much|many|old|long) show list give tell find look_up
    was(?=_(?:ist|sind|hat|war|kostet)) welch\w* wann wo wer wie zeig\w* nenn\w* quel\w* quand qui combien
    montre\w* donne\w* cual\w* cuant\w* cuando donde quien\w* que qual\w* quant\w* quando onde quem dove chi wat
    welke? hoeveel wanneer как\w+ сколько когда где кто что покажи\w*
    什么 什麼 多少 哪 谁 誰 列出 何 いくら いつ どこ 教えて 얼마 무엇 언제 어디 누구
""")
_ASKS_FOR_ROWS = _any_of(
    r"who which list wer welch\w* qui quel\w*s quien\w* cuales quem quais chi кто какие 谁 誰 哪些 누구"
)
_OF_PASSES = _any_of(r"""
    passed passing succe\w+ green bestanden\w* erfolgreich\w* reussi\w* pasaron aprobad\w+ passaram superat\w+
    geslaagd\w* прош\w+ успешн\w+ 通过 通過 成功 合格 통과 성공
""")
_OF_TROUBLE = _any_of(r"""
    wrong broke\w* break\w* fix\w* bugs? fail\w* crash\w* problems? issues? schief\w* kaputt behebe\w* absturz\w*
    panne corrige\w* plante\w* arregla\w* falla\w* falha\w* исправ\w+ сломал\w* упал\w* пада\w+
    修复 出错 崩溃 修正 落ち 오류
""")
_RELATES = _any_of(r"""
    \d_(?:a|al|au|tot|по)_\d
    than others? another else rest except\w* exclud\w* besides? apart aside without but not no non t never only
    all every\w* each any\w* overall whole entire remain\w* same alike like also too as_\w+_as similar\w*
    differ\w* compar\w* relati\w+ versus vs against averag\w* mean median typical\w* (?:un)?usual\w*
    \w*normal\w* outl\w+ odd special stands? share[sd]? percent\w* fraction proportion ratio portion part
    rank\w* position place[sd]? top bottom most least more less fewer best worst better worse
    (?!request|interest|guest)\w{3,}est above below over under exceed\w* beat\w* out\w{3,} ahead behind between
    through to(?=_\d) before after since until till next previous\w* prior preced\w+ follow\w* earlier later
    near\w* clos(?:e|er) around neighbo\w+ adjacent onwards? within match\w* equal\w* duplicat\w+ compet\w+
    peers? rivals? colleagues? cowork\w+ teammates? als ander\w* ubrig\w* ausser ohne nicht kein\w* alle\w?
    jede\w? \w*selbe\w? \w*gleich\w* ahnlich\w* durchschnitt\w* \w*anteil\w* prozent\w* rang\w* platz mehr
    weniger \w{3,}ste[nmrs]? uber unter zwischen vor nach seit bis ab plus moins autres? sauf hormis sans
    pas tou(?:s|te?s?) memes? moyenne pourcent\w* classe\w* rapport dessus dessous entre avant apres depuis
    jusqu\w* suivant\w* mas menos otr[oa]s? demas excep\w+ salvo sin tod[oa]s? mism[oa]s? promedio
    medi[ao] porcent\w+ puesto posi[cz]\w+ m[ae][yijln]h?ore?s? encima debajo antes despues desde hasta
    siguiente\w* anterior\w* mais outr[oa]s? exceto sem nao mesm[oa]s? acima abaixo depois ate piu meno
    altr[oaie] tranne eccetto senza tutt[ie] stess[oaie] rispetto sopra sotto tra prima dopo dan behalve niet
    \w*zelfde gemiddeld\w* meer minder tussen na чем друг\w+ остальн\w+ кроме без не вс[еех]+ же средн\w+
    дол[яюие] процент\w* мест[ое] сам\w+ наи\w+ больше меньше выше ниже между до после сравн\w+ следующ\w+
    предыдущ\w+
    [比除最均占佔排同前后後间間他余餘不没沒非超低高于於至到率割位]
    以[外上下降来] 所有 全 より から まで ない
    보다 제외 평균 비율 순위 가장 같 다른 이[전후상하] 사이 모든 전체
""")
_SIGNS = re.compile(r"[<>≤≥≠%]|!=|\d ?(?:–|\.\.|~| - ) ?\w")


def plain(text: str) -> str:
    """In lower case and without accents."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _MARKS.sub("", unicodedata.normalize("NFKD", text.casefold())))


def words_of(text: str) -> list[str]:
    return _WORD.findall(text)


def is_unspaced(word: str) -> bool:
    return bool(_IS_UNSPACED.match(word))


class Wording:
    def __init__(self, request: str) -> None:
        self.request = unicodedata.normalize("NFKC", request)

    @lazy
    def phrase(self) -> str:
        """The plain words, each with a space on either side."""
        return f" {' '.join(words_of(plain(self.request)))} "

    @lazy
    def terms(self) -> set[str]:
        """Plain words, paths, ids and times. In a script without spaces, any two neighbours."""
        found: list[str] = _TERM.findall(plain(self.request))
        pairs = (term[at : at + 2] for term in filter(is_unspaced, found) for at in range(len(term) - 1))
        return {*pairs, *(term for term in found if not is_unspaced(term))}

    @lazy
    def asks_for_a_value(self) -> bool:
        return bool(_ASKS_FOR_A_VALUE.search(self.phrase))

    @lazy
    def asks_for_rows(self) -> bool:
        return bool(_ASKS_FOR_ROWS.search(self.phrase))

    @lazy
    def asks_for_passes(self) -> bool:
        return self.asks_for_a_value and bool(_OF_PASSES.search(self.phrase))

    @lazy
    def speaks_of_trouble(self) -> bool:
        """An editor that reports a run, and says nothing else, asks for a fix."""
        return not self.request or bool(_OF_TROUBLE.search(self.phrase))

    def relates(self, names: list[str]) -> bool:
        """Whether it sets what it names against the rest, or gives a range. The words of `names` do not count."""
        phrase = self.phrase
        for name in names:
            phrase = phrase.replace(name if is_unspaced(name) else f" {name} ", " 0 " if name[-1].isdigit() else " x ")
        return bool(_RELATES.search(phrase) or _SIGNS.search(self.request))

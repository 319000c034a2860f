"""Words that say how one sentence bears on another. They make a link surer; none is needed for a link to be found."""

import re
from typing import NamedTuple


class Cue(NamedTuple):
    """One that is sought in a whole text, for which a pattern of all its words would be too slow."""

    phrases: str  # between commas
    signs: str  # and words of scripts without spaces; between spaces


def _any(spaced: str, unspaced: str) -> str:
    return rf"(?:\b(?:{spaced})\b|{unspaced})"


DEFINES = re.compile(
    _any(
        r"means?|refers? to|stands for|defined|denotes?|called|known as|hereinafter|bedeutet|bezeichnet|genannt"
        r"|nachfolgend|significa|entiende|entend|désigne|signifie|ci-après|adelante|intende|betekent|означает|далее",
        "是指|系指|简称|称为|とは|という|이란|말한다",
    )
)
EQUATES = Cue(
    "equal, same, plus, minus, times, twice, double, half, alias, than, set to, copy of, copies, value, gleich, "
    "gleiche, derselbe, dieselbe, dasselbe, entspricht, wert, igual, mismo, mesmo, valor, même, égal, vaut, valeur, "
    "uguale, stesso, равен, равно, плюс, значение, совпадает",
    "= -> → 等于 相同 一样 的值 同じ 等しい の値 같",
)
AMENDS = Cue(
    "notwithstanding, despite, regardless, except, exception, amended, amendment, corrected, erratum, errata, "
    "supersede, override, replaced, instead, no longer, not apply, revised, revoked, repealed, deleted, waived, "
    "update, updated, changed, moved, postponed, canceled, cancelled, actually, sorry, wrong, mistake, misspoke, "
    "scratch, make that, after all, as of, abweichend, ungeachtet, unbeschadet, korrektur, berichtigung, nachtrag, "
    "geändert, ersetzt, verschoben, gilt nicht, no obstante, perdón, equivoqué, nonobstant, dérogation, "
    "rectificatif, pardon, finalement, deroga, não obstante, несмотря, исправление, поправка, изменен, перенесен",
    "尽管 更正 改为 改成 说错 其实 推迟 不适用 かかわらず 訂正 変更 延期 適用しない 불구하고 정정 변경",
)
AMENDMENT = Cue(  # in a title
    "addendum, addenda, amendment, erratum, errata, corrigendum, correction, rider, codicil, postscript, nachtrag, "
    "berichtigung, korrektur, avenant, rectificatif, adenda, enmienda, erratas, corrección, aditamento, поправка, "
    "исправление, дополнительное соглашение",
    "补充协议 修正案 勘误 更正 覚書 正誤 訂正 追記 정정",
)
CONVENTION = Cue(  # for reading all the rest
    "otherwise stated, otherwise noted, otherwise indicated, otherwise specified, stated otherwise, noted otherwise, "
    "in thousands, in millions, all amounts, all prices, all figures, all times are, all dates are, all temperatures, "
    "anders angegeben, alle preise, alle beträge, salvo indicación, sauf indication, sauf mention",
    "单位： 単位：",
)
UPDATE = Cue("update, updated, edit, revised, ps, aktualisierung, actualización, upd", "更新")  # only before a colon
REVISES = re.compile(
    "|".join(re.split(", | ", f"{AMENDMENT.phrases} {AMENDMENT.signs} {UPDATE.phrases} {UPDATE.signs}")), re.IGNORECASE
)
COMMON = (  # no names, though a text may have them only twice
    "about above after again against all almost along already also although always among and another any are around "
    "because been before being below between both but came can cannot come could did didn does doing done down during "
    "each either else enough even ever every few finally for from further get give given going got had has have having "
    "her here him his how however into its itself just know last later least less let like made make many might more "
    "most mostly much must near never next nor not nothing now off often once only other our out over own perhaps "
    "previous quite rather really said same say see several she should since some something soon still such take than "
    "that the their them then there these they thing think this those though through thus too took toward under until "
    "upon very want was well went were what when where whether which while who whom whose why will with within without "
    "would yet you your"
)
_OPENING = r"[\W\d]{0,8}"
QUALIFIES = re.compile(  # the sentence before it
    _OPENING
    + _any(
        r"but|however|unless|except|only|otherwise|provided|yet|nevertheless|this (?:does|is|applies)|that said|aber"
        r"|jedoch|allerdings|dies gilt|pero|sin embargo|salvo|mais|toutefois|cependant|tuttavia|mas|porém|но|однако",
        "但|然而|不过|しかし|ただし|다만|그러나|하지만",
    ),
    re.IGNORECASE,
)
CONTINUES = re.compile(
    _OPENING
    + _any(
        r"he|she|it|they|his|her|its|their|this|that|these|those|such|there|then|so|and|also|thus"
        r"|the (?:latter|former|same)|er|sie|es|seine?|ihre?|dies\w*|dort|dann|él|ella|ellos|sus?|est[eoa]s?|il"
        r"|elles?|ils|son|sa|ses|cel\w+|cet?t?e?|ele|ela|quest[oa]|он[аои]?|его|её|их|эт\w+",
        "[他她它这该其此]|[こそ][のれ]|彼|그",
    ),
    re.IGNORECASE,
)
SAID = re.compile(r".,? *(?:\w+ )?(?:said|says|asked|cried|replied|answered|sagte|dijo|dit)\b")  # after a quotation

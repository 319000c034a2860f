"""Recognises a question about everything, by its wording."""

import re

from pflash.compression.scoring.prose import edge_paragraphs
from pflash.prompt.chat import Chat

_WHOLE = r"""(?:
    (?:it|this|that|them|everything|all(?:\ of\ (?:it|this|that))?|the\ above)(?:\ all)?
  | (?:the|this|that|these|those|my)\ (?:(?:whole|entire|full|above|following|attached)\ )?
    (?:document|doc|text|file|paper|article|report|book|story|transcript|meeting|thing|log|source|page|contract)s?
)"""
_END = r"(?=\s*(?:$|[.,:;!?]|(?:in|into|to|for\ me|as|please|briefly|now|again|above|below)\b))"
_BROAD = re.compile(
    rf"""\b(?:summari[sz]e|sum\ up|recap|outline|translate|proofread)(?:\s+{_WHOLE}{_END}|\s*(?:$|[.:!?]))
      | \bsum\ {_WHOLE}\ up\b
      | \b(?:an?|the)\ (?:\w+\ )?(?:summary|overview|recap|gist|(?:key|main)\ (?:points|ideas|takeaways))
        (?:\s+(?:of|in|from)\ {_WHOLE}{_END}|\s*(?:$|[.!?]))
      | \bwhat(?:\ is|'s)\ {_WHOLE}\ about\b
      | \btl;?dr\b | 总结一下 | 總結一下 | 总结全文 | 概括全文 | 全体を要約 | 要約して""",
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST_REQUEST = 400  # bytes


def asks_about_everything(chat: Chat) -> bool:
    message = chat.messages[-1]
    text = message.data.strip()
    edges = [text[begin:end] for begin, end in edge_paragraphs(text) if end - begin <= _LONGEST_REQUEST]
    return message.role == "user" and any(_BROAD.search(edge.decode()) for edge in edges)

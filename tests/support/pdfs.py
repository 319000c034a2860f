"""PDFs written by matplotlib, which shares no code with the library that reads them, or object by object."""

import io

from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure


def pdf_of(*pages):
    """A page that is None has only a picture."""
    data = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}), PdfPages(data) as file:
        for text in pages:
            figure = Figure((8, 11))
            if text is None:
                figure.figimage([[0, 1], [1, 0]])
            else:
                figure.text(0.05, 0.95, text, va="top", fontsize=8)
            file.savefig(figure)
    return data.getvalue()


def page_of(drawing, page="", catalog="", *others):
    """One page, which has the font /F. `others` become the objects from 5 on."""
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R{font}{page}>>",
        f"<</Length {len(drawing)}>>stream\n{drawing}\nendstream",
        *others,
    ]
    body = "".join(f"{number} 0 obj{it}\nendobj\n" for number, it in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>".encode()

import csv
import io
import json
import sqlite3

import pytest

from pflash.compression.material import Origin
from support.material import ARRIVALS, CUSTOMERS, USERS, checked_parts, invoices, is_whole, prose, shown, with_arrivals

ROWS = invoices()
ASK = "What is the total amount for Globex?"


def delimited(rows, delimiter=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def drawn(form, ruler=""):
    return form.format(*ROWS[0]) + ruler + "".join(form.format(*map(str, row.values())) for row in ROWS)


def each(form, before="", after=""):
    return before + "".join(form.format(**row) for row in ROWS) + after


FORMS = {
    "csv": delimited(ROWS),
    "semicolons": "Invoices of March\n\n" + delimited(ROWS, ";"),
    "tsv": delimited([{"n": at} | row for at, row in enumerate(ROWS, 1)], "\t"),
    "quoted": delimited([row | {"note": 'two\nlines, "so"'} for row in ROWS], quoting=csv.QUOTE_ALL),
    "empty rows": delimited(ROWS).replace("\n", "\n\n"),
    "spaced": drawn("{}, {}, {}, {}\n"),
    "markdown": drawn("| {} | {} | {} | {} |\n", "|---|---|---|--:|\n"),
    "psql": drawn(" {:8} | {:11} | {:10} | {:>6}\n", "----------+-------------+------------+-------\n"),
    "boxes": drawn("│ {:8} │ {:11} │ {:10} │ {:>6} │\n", "├──────────┼─────────────┼────────────┼────────┤\n"),
    "aligned": drawn("{:10}{:14}{:12}{:>6}\n"),
    "json": json.dumps({"currency": "EUR", "invoices": ROWS}, indent=2) + "\n",
    "minified": json.dumps(ROWS, separators=(",", ":"), ensure_ascii=False) + "\n",
    "json lines": "".join(json.dumps(row) + "\n" for row in ROWS),
    "yaml": each("  - id: {id}\n    customer: {customer}\n    day: {day}\n    amount: {amount}\n", "invoices:\n"),
    "xml": each(
        '<invoice id="{id}">\n  <customer>{customer}</customer>\n  <amount>{amount}</amount>\n</invoice>\n',
        "<invoices>\n",
        "</invoices>\n",
    ),
    "html": each(
        "<tr><td>{id}</td><td><b>{customer}</b></td><td>{amount}</td></tr>\n",
        "<table>\n<tr><th>id</th><th>customer</th><th>amount</th></tr>\n",
        "</table>\n",
    ),
}


def ids_in(text):
    return {row["id"] for row in ROWS if row["id"] in text}


def ids_of(*customers):
    return {row["id"] for row in ROWS if row["customer"] in customers}


@pytest.mark.parametrize(("form", "arrival"), with_arrivals(FORMS))
def test_the_header_and_all_named_rows_stay(form, arrival):
    served = shown(ARRIVALS[arrival](FORMS[form]), ASK, "passages")
    assert ids_of("Globex") <= ids_in(served) and "customer" in served
    assert len(ids_in(served)) < 90


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("request_", "need"), [("What is the average amount?", "passages"), (ASK, "work")])
def test_a_table_is_whole_unless_a_question_names_rows(form, request_, need):
    assert is_whole(FORMS[form], request_, need)


def test_the_rows_that_are_shown_give_the_sum_that_sqlite_gives():
    served = shown(FORMS["csv"], ASK, "passages")
    rows = list(csv.DictReader(line for line in served.splitlines() if line[0] != "["))
    database = sqlite3.connect(":memory:")
    database.execute("create table t (id, customer, day, amount)")
    database.executemany("insert into t values (:id, :customer, :day, :amount)", ROWS)
    (total,) = database.execute("select sum(amount) from t where customer = 'Globex'").fetchone()
    assert sum(int(row["amount"]) for row in rows if row["customer"] == "Globex") == total
    markers = [part.marker.split(" ", 1) for part in checked_parts(FORMS["csv"], ASK, "passages") if part.marker]
    assert {words for _, words in markers} == {'rows that do not name "Globex"'}
    assert len(rows) + sum(int(count) for count, _ in markers) == len(ROWS)


@pytest.mark.parametrize(
    ("request_", "wanted"),
    [
        ("how much did globex pay?", ids_of("Globex")),
        ("What are the amounts of Globex and Hooli?", ids_of("Globex", "Hooli")),
        ("Wie hoch ist der Betrag von Muller?", ids_of("Müller GmbH")),
        ("Quel est le montant de la facture INV-1042 ?", {"INV-1042"}),
        ("Which invoices were issued on the day of INV-1042?", {"INV-1014", "INV-1042", "INV-1070", "INV-1098"}),
        ("What did the customer of INV-1042 pay?", ids_of(ROWS[42]["customer"])),
        ("Globex的金额是多少？", ids_of("Globex")),
        ("What are the day and amount of inv 1042?", {"INV-1042"}),
        ("Which invoices have the day 2025-03-05?", {row["id"] for row in ROWS if row["day"] == "2025-03-05"}),
    ],
)
def test_rows_are_named_in_any_case_and_language(request_, wanted):
    assert wanted <= (ids := ids_in(shown(FORMS["csv"], request_, "passages"))) and len(ids) < 110


@pytest.mark.parametrize(
    "request_",
    [
        "Is Globex above average?",
        "Is Globex a good customer?",
        "What is the total of everyone except Globex?",
        "What is Globex's share of the total?",
        "What % is from Globex?",
        "What rank does Globex have?",
        "Where does Globex stand?",
        "Who paid more than Globex?",
        "Who else paid on the day of INV-1042?",
        "Who bought on INV-1042's date?",
        "Wer kaufte am Tag von INV-1042?",
        "Which invoice came after INV-1042?",
        "Show INV-1010 to INV-1020",
        "Show INV-1010 - INV-1020",
        "What was billed from 2025-03-05 to 2025-03-09?",
        "What was billed on 5 March?",
        "What did Globex and Inittek pay?",
        "what did globex and the german firm pay?",
        "What did Globex, Inittek pay?",
        "What is in row 17?",
        "What is the total, and what is Globex's?",
        "Welchen Anteil hat Globex?",
        "Wer zahlte mehr als Globex?",
        "¿Quién pagó más que Globex?",
        "Кто заплатил больше, чем Globex?",
        "除了Globex还有谁？",
        "Kuka maksoi enemmän kuin Globex?",
    ],
)
def test_a_question_that_may_need_other_rows_gets_them_all(request_):
    assert is_whole(FORMS["csv"], request_)


def test_other_spellings_of_a_name_and_cells_left_empty_below_it_stay():
    names = {3: "Globex", 4: "", 5: "", 30: "GLOBEX Corp.", 60: "Glöbex", 90: "The Globex Group"}
    rows = [row | {"customer": names.get(at, CUSTOMERS[1 + at % 5])} for at, row in enumerate(ROWS)]
    served = shown(delimited(rows), ASK, "passages")
    assert {ROWS[at]["id"] for at in names} <= ids_in(served) and len(ids_in(served)) < 20


@pytest.mark.parametrize("key", ["{}", "E-{}"])
def test_rows_that_refer_to_each_other_stay_together(key):
    bosses = {20: 45, 45: 70, 70: 95, 110: 20}
    rows = [{"id": key.format(at), "name": f"Person{at}x", "boss": key.format(bosses.get(at, 1))} for at in range(130)]
    served = shown(delimited(rows), "Who is the boss of the boss of Person20x?", "passages")
    assert all(f"Person{at}x" in served for at in (20, 45, 70, 95, 110)) and "Person60x" not in served


@pytest.mark.parametrize("row", ["INV-1070,a,b,", "In dollars from here on,,,\nINV-1070,"])
def test_a_row_that_is_out_of_shape_or_heads_a_group_stays(row):
    text = FORMS["csv"].replace("INV-1070,", row)
    assert row[:8] in shown(text, "What is the amount of INV-1020?", "passages")


@pytest.mark.parametrize("beside", ["Hooli is the new name of Globex.\n", delimited(ROWS[:20], ";")])
def test_a_table_is_whole_if_other_text_bears_on_its_rows(beside):
    assert is_whole(f"{beside}\n{FORMS['csv']}", ASK)


def test_the_question_beside_the_table_is_no_such_text():
    served = shown(f"{FORMS['csv']}\n{ASK}", ASK, "passages", Origin())
    assert ASK in served and len(ids_in(served)) < 90


def test_prose_around_a_table_still_goes_to_the_scorer():
    found = checked_parts(prose(5) + "\n" + FORMS["markdown"] + "\n" + prose(5), "Who wrote?", "passages")
    assert [(part.kind, part.fate) for part in found] == [
        ("prose", "scored"),
        ("records", "needed"),
        ("prose", "scored"),
    ]


def test_a_row_keeps_the_row_above_that_names_its_group():
    grouped = [row | {"customer": "" if at % 10 else f"Group{at}"} for at, row in enumerate(ROWS)]
    served = shown(delimited(grouped), "What is the customer of INV-1045?", "passages")
    assert "Group40" in served and "Group70" not in served


def test_a_table_with_cells_that_span_rows_is_whole():
    table = each("<tr><td>{id}</td><td>{amount}</td></tr>\n", "<table>\n", "</table>\n")
    ask = "What is the amount of INV-1045?"
    assert not is_whole(table, ask)
    assert is_whole(table.replace("<td>INV-1040", '<td rowspan="9">Paid</td><td>INV-1040'), ask)


def test_the_rows_that_explain_the_header_stay():
    marks = "".join(f"S-{100 + at},{at % 17},{at % 41}\n" for at in range(90))
    served = shown(
        f"student,quiz,exam\nout of,20,50\nweight,0.3,0.7\n{marks}", "What is the grade of S-150?", "passages"
    )
    assert "weight,0.3" in served and "S-150" in served and "S-120" not in served


def test_a_record_that_takes_several_rows_is_not_cut():
    text = "".join(
        f"BEGIN:VEVENT\nDTSTART:202506{at:02}\nSUMMARY:{USERS[at % 9].title()}\nEND:VEVENT\n" for at in range(30)
    )
    assert is_whole(text, "When is Carol?")


@pytest.mark.parametrize("pointer", ["T-130,merged into T-104,ann\n", "T-130,closed,ann\n  see T-104 for the rest\n"])
def test_a_row_brings_every_row_of_an_id_that_it_names(pointer):
    rows = [f"T-{100 + at % 25},step {at},{USERS[at % 7]}\n" for at in range(100)]
    text = "".join(["ticket,event,by\n", *rows[:60], pointer, *rows[60:]])
    served = shown(text, "What is the status of T-130?", "passages")
    assert served.count("T-104,step") == 4 and "T-110," not in served


@pytest.mark.parametrize("name", ["Amazon", "Amz" + "z" * 60 + "n"])
def test_a_name_is_found_where_it_is_cut_short(name):
    shops = ["Tesco", name, "Shell", "Boots", "A" + "z" * 30 + "q", "AMZN MKTP UK"]
    text = "day,shop,paid\n" + "".join(f"{at},{shops[at % 6]},{at + 200}\n" for at in range(600, 1200, 11))
    text += "".join(f"{at},Tesco,1\n" for at in range(40))
    served = shown(text, f"What did I pay {name}?", "passages")
    assert served.count("AMZN") == text.count("AMZN") and len(served) < len(text)


@pytest.mark.parametrize(("head", "indent"), [("{},,,\n", ""), ("{},7,8,9\n", "  ")])
def test_the_heading_of_a_group_stands_for_its_rows(head, indent):
    text = "name,jan,feb,mar\n"
    for group, name in enumerate(CUSTOMERS):
        text += head.format(name) + "".join(f"{indent}K-{group}{at},{at},{group}.{at},3\n" for at in range(10, 30))
    text = "".join(f"| {row.replace(',', ' | ')} |\n" for row in text.splitlines())
    assert is_whole(text, "What is listed for Hooli?") and not is_whole(text, "What is the feb of K-315?")

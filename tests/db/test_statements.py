import pytest
from django.db import models
from django.db.models import functions
from django.db.models.expressions import RawSQL

from distlock import LockError
from distlock._db.origins import Origin, get_origin
from distlock._db.statements import Kind, classify_sql, parse_savepoint_name, split_script
from tests.testapp.models import Item, Sale


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ('SELECT "update" FROM t WHERE id IN (%s) FOR NO KEY UPDATE', Kind.READ),
        ("/* a */ -- c\n (select count(*) from t) union (select 1);", Kind.READ),
        (r"SELECT '\''; DELETE FROM t; -- '", Kind.OTHER),  # two statements on MySQL
        ("SELECT 'a; COMMIT', $x$ ; COMMIT $x$", Kind.OTHER),
        ("SET STATEMENT max_statement_time=1 FOR UPDATE t SET n = 1", Kind.OTHER),
        ("/*!50000 UPDATE t SET n = 1 */", Kind.OTHER),
        ("SET @n = sell(1)", Kind.OTHER),
        ("SET search_path = a; UPDATE t SET n = 1", Kind.OTHER),
        ("CALL sell('a;b')", Kind.MAY_COMMIT),
        ("truncate t", Kind.MAY_COMMIT),
        ("create temporary table u (n int)", Kind.OTHER),
        ("DROP TABLE u; UPDATE t SET n = 1", Kind.MAY_COMMIT),
        ("CREATE TRIGGER a AFTER INSERT ON t BEGIN DELETE FROM u; END", Kind.MAY_COMMIT),
        ("BEGIN; UPDATE t SET n = 1", Kind.SCRIPT),
        ("SET TRANSACTION READ WRITE; UPDATE t SET n = 1", Kind.SCRIPT),
        ("UPDATE t SET note = 'a; COMMIT';", Kind.WRITE),
        ("SET search_path = a, public", Kind.SETTING),
        ("rollback work to savepoint a", Kind.ROLLBACK_TO),
        ("ROLLBACK /* back to the start */", Kind.ROLLBACK),
    ],
)
def test_classify_returns_statement_kind(sql, kind):
    assert classify_sql(sql) is kind


def test_savepoint_name_excludes_sql_comment():
    assert (
        parse_savepoint_name("""ROLLBACK TO SAVEPOINT "s1_x2" /*controller='a b'*/;""") == "s1_x2"
    )


def get_queryset_origin(queryset):
    return get_origin(queryset.query)


class CustomFunction(models.Func):
    function, output_field = "sell", models.IntegerField()


@pytest.mark.django_db
@pytest.mark.parametrize(
    "expression",
    [
        CustomFunction("pk"),
        models.Func("pk", function="sell"),
        functions.Abs("pk", function="sell"),
        RawSQL("sell(1)", [], models.IntegerField()),
    ],
    ids=lambda expression: type(expression).__name__,
)
def test_custom_expression_is_detected_in_any_clause(expression):
    items = Item.objects.all()
    filtered = items.filter(stock__in=[1, expression + 1])
    relation = models.FilteredRelation("sales", condition=models.Q(sales__pk=expression))
    for queryset in [
        filtered,
        items.annotate(value=functions.Coalesce(expression, 0)),
        items.order_by(expression.desc()),
        items.union(filtered),
        items.filter(models.Exists(filtered)),
        items.annotate(sale=relation).filter(sale__buyer="a"),
        Sale.objects.filter(item__in=filtered),
        items.extra(where=["sell(1)"]),
        items.extra(select={"value": "sell(1)"}),
    ]:
        assert get_queryset_origin(queryset) is Origin.UNKNOWN, queryset.query


@pytest.mark.django_db
@pytest.mark.parametrize(
    "expression",
    [
        *(
            getattr(models, name)("stock")
            for name in ["Avg", "Count", "Max", "StdDev", "Sum", "Variance"]
        ),
        *(
            getattr(functions, name)("stock")
            for name in ["Abs", "Ceil", "Ln", "Round", "Sign", "Sqrt"]
        ),
        functions.Concat(
            functions.Lower(functions.Cast("stock", models.CharField(max_length=9))),
            functions.Trim(models.Value("a")),
        ),
        functions.TruncDay(functions.Now()),
        functions.ExtractWeekDay(functions.Now()),
        functions.JSONObject(n=functions.Coalesce("stock", 0)),
        models.Window(functions.RowNumber(), order_by="stock"),
        models.Exists(Item.objects.filter(sales__buyer__icontains="a", sales__buyer__regex="b")),
    ],
    ids=lambda expression: type(expression).__name__,
)
def test_builtin_expressions_have_managed_origin(expression):
    assert get_queryset_origin(Item.objects.annotate(value=expression)) is Origin.MANAGED


def test_split_wraps_script_in_one_transaction():
    level = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"
    assert split_script(f"{level};a;b", False) == (["BEGIN", level], "a;b", ["COMMIT"])
    assert split_script(f"{level};a;b", True) == ([level], "a;b", [])
    assert split_script("BEGIN;a", False) == (["BEGIN"], "a", [])


def test_split_rejects_commit_inside_script():
    with pytest.raises(LockError, match="call of its own"):
        split_script("a; COMMIT; b", False)

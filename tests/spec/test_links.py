"""Links between related tables, from names and a schema alone."""

import pytest

from incrowd import UserError
from incrowd.spec.links import describe_links, resolve_database_unit, resolve_layout
from incrowd.spec.schema import parse_schema


def resolve(tables, person=None, schema="", times=()):
    headers, declared = {n: c.split() for n, c in tables.items()}, parse_schema(schema)
    unit = resolve_database_unit(headers, declared, person)
    return resolve_layout(headers, declared, unit.column, times)


SHOP = {
    "items": "order_id sku quantity",
    "orders": "order_id customer_id time amount",
    "customers": "customer_id age",
}


@pytest.mark.parametrize(
    ("tables", "person", "expected"),
    [
        (
            SHOP,
            None,
            ["orders.customer_id → customers.customer_id", "items.order_id → orders.order_id"],
        ),
        (
            {"users": "id age", "orders": "id user_id amount", "order_items": "id order_id n"},
            None,
            ["orders.user_id → users.id", "order_items.order_id → orders.id"],
        ),
        (
            {"people": "id age", "visits": "id person_id page"},
            "people.id",
            ["visits.person_id → people.id"],
        ),
        (
            {"dim_customer": "CustomerID Age", "fact_sales": "customer_id Amount"},
            None,
            ["fact_sales.customer_id → dim_customer.CustomerID"],
        ),
        (
            {"header": "InvoiceNo customer_id date", "lines": "InvoiceNo StockCode date"},
            None,
            ["header.customer_id → the person (customer_id)", "lines.InvoiceNo → header.InvoiceNo"],
        ),
        (
            {"lines": "user_id receipt_no n", "sales": "receipt_no user_id store_id"},
            None,
            ["sales.user_id → the person (user_id)", "lines.receipt_no → sales.receipt_no"],
        ),
        (
            {"orders": "user_id store_id amount", "reviews": "user_id store_id stars"},
            None,
            ["orders.user_id → the person (user_id)", "reviews.user_id → the person (user_id)"],
        ),
        (
            {
                "x_customers_2024": "customer_id customer_unique_id city",
                "x_order_items_2024": "order_id order_item_id price",
                "x_orders_2024": "order_id customer_id status",
            },
            None,
            [
                "x_customers_2024.customer_unique_id → the person (customer_unique_id)",
                "x_orders_2024.customer_id → x_customers_2024.customer_id",
                "x_order_items_2024.order_id → x_orders_2024.order_id",
            ],
        ),
        (
            {
                "account": "account_id area_id opened",
                "member": "member_id area_id",
                "holder": "holder_id member_id account_id",
                "loan": "loan_id account_id amount",
            },
            None,
            [
                "holder.member_id → member.member_id",
                "holder.account_id → account.account_id (shared)",
                "loan.account_id → account.account_id",
            ],
        ),
        (
            {"customers": "customer_id order_id", "orders": "order_id customer_id"},
            None,
            ["orders.customer_id → customers.customer_id"],
        ),
        (
            {**SHOP, "items": "item_id order_id n", "returns": "customer_id order_id item_id why"},
            None,
            [
                "orders.customer_id → customers.customer_id",
                "items.order_id → orders.order_id",
                "returns.item_id → items.item_id",
            ],
        ),
    ],
)
def test_links_come_from_names(tables, person, expected):
    assert describe_links(resolve(tables, person)) == expected


def test_order_of_tables_does_not_change_links():
    reordered = dict(reversed(SHOP.items()))
    assert describe_links(resolve(reordered)) == describe_links(resolve(SHOP))


TWO_PARENTS = {**SHOP, "cards": "card_id customer_id", "payments": "order_id card_id paid"}


@pytest.mark.parametrize(
    ("tables", "person", "message", "schema", "link"),
    [
        (
            TWO_PARENTS,
            None,
            "parent of 'payments' is ambiguous",
            'tables.payments.parent = "cards"',
            "payments.card_id → cards.card_id",
        ),
        (
            {"views": "user_id session_id page", "buys": "user_id session_id amount"},
            None,
            "link on 'session_id' is ambiguous",
            'tables.buys.key = "session_id"',
            "views.session_id → buys.session_id",
        ),
        (
            {"views": "user_id session_id page", "buys": "user_id session_id amount"},
            None,
            "link on 'session_id' is ambiguous",
            'columns.session_id.kind = "identifier"',
            "views.user_id → the person (user_id)",
        ),
        (
            {"customers": "customer_id age", "sales": "buyer amount"},
            None,
            "No key links 'sales'",
            'tables.sales.references.buyer = "customers"',
            "sales.buyer → customers.customer_id",
        ),
        (
            {**SHOP, "reviews": "customer_id sku stars", "products": "sku price"},
            None,
            "link to 'products' is ambiguous",
            "tables.products.public = true",
            "reviews.sku → products.sku (public)",
        ),
    ],
)
def test_ambiguous_link_is_refused_until_schema_states_it(tables, person, message, schema, link):
    with pytest.raises(UserError, match=f"{message}.*Nothing was spent"):
        resolve(tables, person)
    assert link in describe_links(resolve(tables, person, schema))


def test_generic_id_is_person_in_one_table_only():
    tables = {"users": "id age", "orders": "id user_id amount"}
    with pytest.raises(UserError, match=r"person='users\.id'"):
        resolve(tables, "id")
    layout = resolve(tables, "users.id")
    assert dict(layout["orders"].keys) == {"id": "key(orders)", "user_id": layout.person}


@pytest.mark.parametrize("table", ["customers", "orders"])
def test_table_with_person_cannot_be_public(table):
    with pytest.raises(UserError, match="cannot be public"):
        resolve(SHOP, "customer_id", f"tables.{table}.public = true")


@pytest.mark.parametrize("name", ["customers.age", "count(items)", "index()"])
def test_reserved_column_name_is_refused(name):
    with pytest.raises(UserError, match="Rename the column"):
        resolve({**SHOP, "orders": f"order_id customer_id {name}"})


def test_order_is_not_person():
    with pytest.raises(UserError, match="does not protect persons"):
        resolve(SHOP, "order_id")


def test_identifier_stays_key_and_category_does_not():
    identifier = resolve(SHOP, schema='columns.order_id.kind = "identifier"')
    assert identifier["items"].parent == "orders"
    tables = {**SHOP, "items": "order_id item_id"}
    assert resolve(tables)["items"].columns == ()
    category = resolve(tables, schema='columns.item_id.kind = "category"')
    assert category["items"].columns == ("item_id",)


def test_time_is_found_in_each_table_that_has_it():
    tables = {**SHOP, "calls": "customer_id time closed"}
    times = {t.name: t.time for t in resolve(tables, times=["time"]).tables if t.time}
    assert times == {"orders": "time", "calls": "time"}
    assert resolve(tables, times=["calls.closed"])["orders"].time is None
    with pytest.raises(UserError, match="two columns of 'calls'"):
        resolve(tables, times=["time", "closed"])
    with pytest.raises(UserError, match="Did you mean 'time'"):
        resolve(tables, times=["tme"])

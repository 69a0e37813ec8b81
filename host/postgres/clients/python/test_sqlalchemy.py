"""SQLAlchemy and pandas with their default settings. Every expected value is PostgreSQL 15's."""

import os
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, selectinload

JOINED = datetime(2024, 2, 29, 12, tzinfo=UTC)


class Base(DeclarativeBase):
    pass


class Author(Base):
    __tablename__ = "authors"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(20), index=True)
    token: Mapped[uuid.UUID] = mapped_column(default=uuid.uuid4)
    joined: Mapped[datetime] = mapped_column(sa.DateTime(timezone=True), default=JOINED)
    rating: Mapped[float | None]
    fee: Mapped[Decimal] = mapped_column(default=Decimal("1.5"))
    tier: Mapped[str] = mapped_column(sa.Text, server_default="basic")
    books: Mapped[list["Book"]] = relationship(cascade="all, delete-orphan")


class Book(Base):
    __tablename__ = "books"
    author_id: Mapped[int] = mapped_column(sa.ForeignKey("authors.id"), primary_key=True)
    number: Mapped[int] = mapped_column(sa.BigInteger, sa.Identity(start=10), primary_key=True)
    price: Mapped[Decimal] = mapped_column(sa.Numeric(8, 2))


@pytest.fixture(scope="module")
def engine() -> Iterator[sa.Engine]:
    engine = sa.create_engine(sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
    Base.metadata.create_all(engine)
    Base.metadata.create_all(engine)
    yield engine
    Base.metadata.drop_all(engine)
    engine.dispose()


def test_the_orm_adds_finds_changes_and_deletes(engine: sa.Engine) -> None:
    with Session(engine) as session:
        authors = [Author(name=f"a{n}", rating=n / 2) for n in range(1100)]
        authors[7].books = [Book(price=Decimal("9.99")), Book(price=Decimal(5))]
        session.add_all(authors)
        session.flush()
        names = {author.id: author.name for author in authors}
        seventh = authors[7].id
        session.commit()
        assert {row.id: row.name for row in session.execute(sa.select(Author.id, Author.name))} == names

        author = session.get_one(Author, seventh, options=[selectinload(Author.books)])
        assert (author.tier, author.joined, author.rating, str(author.fee)) == ("basic", JOINED, 3.5, "1.5")
        assert session.scalar(sa.select(Author.id).where(Author.token == author.token)) == seventh
        author.rating = None
        spent = sa.select(Author.name, sa.func.sum(Book.price)).join(Book).group_by(Author.id).limit(3)
        assert [tuple(row) for row in session.execute(spent)] == [("a7", Decimal("14.99"))]
        assert session.query(Author).filter(Author.name.startswith("a7"), Author.rating.is_(None)).count() == 1
        session.delete(author)
        session.commit()
        assert session.query(Book).count() == 0


def test_reflection_finds_what_was_declared(engine: sa.Engine) -> None:
    found = sa.inspect(engine)
    assert {"authors", "books"} <= set(found.get_table_names())
    columns = [(it["name"], it["type"].compile(engine.dialect), it["default"]) for it in found.get_columns("authors")]
    assert columns == [
        ("id", "INTEGER", "nextval('authors_id_seq'::regclass)"),
        ("name", "VARCHAR(20)", None),
        ("token", "UUID", None),
        ("joined", "TIMESTAMP WITH TIME ZONE", None),
        ("rating", "DOUBLE PRECISION", None),
        ("fee", "NUMERIC", None),
        ("tier", "TEXT", "'basic'::text"),
    ]
    assert [it["name"] for it in found.get_columns("authors") if it["nullable"]] == ["rating"]
    identity = found.get_columns("books")[1]["identity"]
    assert identity is not None
    assert identity["start"] == 10
    assert found.get_pk_constraint("books")["constrained_columns"] == ["author_id", "number"]
    [reference] = found.get_foreign_keys("books")
    assert (reference["referred_table"], reference["referred_columns"]) == ("authors", ["id"])
    assert [(it["name"], it["column_names"]) for it in found.get_indexes("authors")] == [("ix_authors_name", ["name"])]

    everything = sa.MetaData()
    everything.reflect(engine, views=True)
    assert everything.tables["books"].c.author_id.references(everything.tables["authors"].c.id)


def test_pandas_writes_and_reads_a_frame(engine: sa.Engine) -> None:
    frame = pd.DataFrame(
        {
            "n": [1, 2, 3],
            "Unit Price": [0.5, None, 2.25],
            "name": ["a", None, "é"],
            "sold": [True, False, True],
            "at": pd.to_datetime(pd.Series(["2024-01-01 10:00", "2024-02-29 00:00", None])),
        }
    )
    frame.to_sql("frames", engine)
    frame.to_sql("frames", engine, if_exists="replace", index=False)
    frame.to_sql("frames", engine, if_exists="append", index=False, method="multi")
    twice = pd.concat([frame, frame]).sort_values("n", ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_sql("frames", engine).sort_values("n", ignore_index=True), twice)
    assert pd.read_sql("select sum(n) as total from frames", engine)["total"][0] == 12
    with engine.begin() as db:
        db.execute(sa.text("drop table frames"))

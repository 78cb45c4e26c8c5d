"""SQLAlchemy's ORM, over each of the drivers that it can use."""

import pytest
from drivers.rules import CONSERVED, refused
from sqlalchemy import create_engine, inspect, make_url, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "t"
    id: Mapped[int] = mapped_column(primary_key=True)


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int]


@pytest.fixture(params=["psycopg", "psycopg2", "pg8000", "asyncpg"])
def in_session(request):
    """Calls a function with a Session whose engine goes through the proxy."""

    async def call(proxy, work):
        url = make_url(proxy.dsn).set(drivername=f"postgresql+{request.param}")
        if request.param == "asyncpg":
            engine = create_async_engine(url, pool_pre_ping=True)
            async with AsyncSession(engine) as session:
                await session.run_sync(work)
            await engine.dispose()
        else:
            engine = create_engine(url, pool_pre_ping=True)
            with Session(engine) as session:
                work(session)
            engine.dispose()

    return call


async def test_a_failed_nested_transaction_undoes_only_itself(db, guard, in_session):
    db.execute("INSERT INTO t VALUES (9)")

    def work(session):
        with session.begin():
            session.add(Row(id=1))
            with pytest.raises(IntegrityError), session.begin_nested():
                session.add_all([Row(id=2), Row(id=9)])
            with session.begin_nested():
                session.add(Row(id=3))

    await in_session(guard(), work)
    assert db.ids() == [1, 3, 9]


async def test_a_failed_check_leaves_the_session_usable(db, guard, in_session):
    def work(session):
        session.get(Account, 1).balance -= 100
        with refused("check_failed"):
            session.commit()
        session.rollback()
        source, target = session.scalars(select(Account).order_by(Account.id).with_for_update())
        source.balance -= 100
        target.balance += 100
        session.commit()

    await in_session(guard(check=[CONSERVED]), work)
    assert db.balances() == [400, 100]


async def test_reflection_works_in_a_read_only_profile(guard, in_session):
    def work(session):
        inspector = inspect(session.connection())
        assert [column["name"] for column in inspector.get_columns("accounts")] == ["id", "balance"]
        assert inspector.get_pk_constraint("accounts")["constrained_columns"] == ["id"]
        assert inspector.get_indexes("accounts") == []

    await in_session(guard(allow=["read"]), work)

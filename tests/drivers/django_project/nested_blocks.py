"""Uses the ORM, and prints the error that each careless step gets."""

from contextlib import suppress

import django
from django.db import Error, IntegrityError, connection, transaction

django.setup()

from shop.models import Row  # noqa: E402 (models load only after setup)

with transaction.atomic():
    Row.objects.create(id=1)
    with suppress(IntegrityError), transaction.atomic():
        Row.objects.create(id=2)
        Row.objects.create(id=1)
    with transaction.atomic():
        Row.objects.get_or_create(id=3)
print([row.id for row in Row.objects.order_by("id").iterator(chunk_size=1)])

try:
    Row.objects.create(id=4)
except Error as error:
    print(error)

try:
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("INSERT INTO t VALUES (5)")
        with suppress(IntegrityError):
            cursor.execute("INSERT INTO t VALUES (1)")
except Error as error:
    print(error)

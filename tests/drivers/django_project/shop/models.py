from typing import ClassVar

from django.db import models


class Item(models.Model):
    name = models.TextField()

    class Meta:
        indexes: ClassVar = [models.Index(fields=["name"], name="item_name")]


class Row(models.Model):
    id = models.IntegerField(primary_key=True)

    class Meta:
        db_table = "t"
        managed = False

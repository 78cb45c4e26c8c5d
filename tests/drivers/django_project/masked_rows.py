"""Uses the ORM on a table with masked columns, and prints what it sees."""

import json

import django
from django.db import Error, models, transaction

django.setup()


class Customer(models.Model):
    id = models.AutoField(primary_key=True)
    name = models.TextField()
    email = models.TextField(null=True)
    phone = models.CharField(max_length=12, null=True)
    born = models.DateField(null=True)

    class Meta:
        app_label = "shop"
        db_table = "customers"


class Sale(models.Model):
    customer = models.ForeignKey(Customer, models.DO_NOTHING)

    class Meta:
        app_label = "shop"
        db_table = "sales"


with transaction.atomic():
    everyone = list(Customer.objects.order_by("id").distinct())
    for each in everyone:
        each.name += "!"
        each.save()
    Customer.objects.bulk_update(everyone, ["name", "email", "born"])
    bob = Customer.objects.select_for_update().get(email="secret-bob@x.org")
    Customer.objects.create(name="New", email="new@x.org", born="2001-01-01")
    Customer.objects.bulk_create([Customer(name="Bulk", email=f"{n}@x.org") for n in range(2)])
    _, is_new = Customer.objects.get_or_create(email="new@x.org")
    counted = Customer.objects.annotate(sales=models.Count("sale")).get(pk=1)
    sale = Sale.objects.select_related("customer").get(pk=3)

try:
    with transaction.atomic():
        bob.pk = None
        bob.save()
except Error as error:
    print(json.dumps([len(everyone), is_new, counted.sales, sale.customer.email, str(error)]))

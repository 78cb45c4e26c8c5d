"""A job with generated keys, references to them and stamps. It prints how it ended."""

import uuid
from datetime import timedelta

import django
from django.db import DatabaseError, models, transaction
from django.utils import timezone

django.setup()


class Campaign(models.Model):
    name = models.TextField()
    started = models.DateTimeField(auto_now_add=True)

    class Meta:
        app_label = "shop"


class Voucher(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    campaign = models.ForeignKey(Campaign, models.CASCADE)
    amount = models.DecimalField(max_digits=8, decimal_places=2)
    expires = models.DateTimeField()

    class Meta:
        app_label = "shop"


class Member(models.Model):
    credit = models.IntegerField()
    changed = models.DateTimeField(auto_now=True)

    class Meta:
        app_label = "shop"


try:
    with transaction.atomic():
        campaign = Campaign.objects.create(name="Spring")
        expires = timezone.now() + timedelta(days=30)
        vouchers = [Voucher(campaign=campaign, amount=n % 7, expires=expires) for n in range(1100)]
        Voucher.objects.bulk_create(vouchers, batch_size=400)
        for member in Member.objects.order_by("id"):
            member.credit += 25
            member.save()
    print("committed")
except DatabaseError as error:
    print(error)

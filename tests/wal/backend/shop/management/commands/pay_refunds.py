import time

from django.core.management.base import BaseCommand
from django.db import transaction
from django.utils import timezone
from shop.models import Refund, RefundJob


class Command(BaseCommand):
    help = "Pays the refunds that are due, many customers' in one transaction."

    def handle(self, **options):
        while True:
            with transaction.atomic():
                for job in RefundJob.objects.select_related("order").filter(
                    due__lte=timezone.now()
                ):
                    order = job.order
                    Refund.objects.create(
                        customer_id=order.customer_id, order=order, amount=order.total
                    )
                    job.delete()
            time.sleep(0.3)

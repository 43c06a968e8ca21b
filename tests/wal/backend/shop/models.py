from django.db import models


class Customer(models.Model):
    name = models.TextField()


class Order(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    item = models.TextField()
    total = models.DecimalField(max_digits=10, decimal_places=2)
    status = models.CharField(max_length=20, default="paid")
    updated_at = models.DateTimeField(auto_now=True)


class Refund(models.Model):
    customer = models.ForeignKey(Customer, models.CASCADE)
    order = models.ForeignKey(Order, models.CASCADE)
    amount = models.DecimalField(max_digits=10, decimal_places=2)


class RefundJob(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
    due = models.DateTimeField()

from datetime import timedelta

from django.http import JsonResponse
from django.urls import path
from django.utils import timezone

from shop.models import Customer, Order, RefundJob

REFUND_DELAY = timedelta(seconds=1.5)


def sign_up(request):
    return JsonResponse({"id": Customer.objects.create(name=request.POST["name"]).id})


def buy(request, customer):
    order = Order.objects.create(customer_id=customer, item=request.POST["item"], total="19.90")
    request.session["last_order"] = order.id
    return JsonResponse({"id": order.id})


def show(request, order):
    return JsonResponse(Order.objects.values("id", "status").get(id=order))


def cancel(request, order):
    found = Order.objects.select_for_update().get(id=order)
    found.status = "cancelled"
    found.save()
    RefundJob.objects.create(order=found, due=timezone.now() + REFUND_DELAY)
    return JsonResponse({"id": found.id, "status": found.status})


urlpatterns = [
    path("", lambda request: JsonResponse({})),
    path("customers", sign_up),
    path("customers/<int:customer>/orders", buy),
    path("orders/<int:order>", show),
    path("orders/<int:order>/cancel", cancel),
]

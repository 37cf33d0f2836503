from django.forms import modelform_factory
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from semel.django import app
from shop.models import Order

OrderForm = modelform_factory(Order, fields=["email", "product", "quantity"])


@require_POST
def place_order(request):
    """With ATOMIC_REQUESTS, the order and its message commit together or not at all."""
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    order = form.save()
    app.publish_sync("orders.placed", {"id": order.pk}, id=f"placed-{order.pk}")
    return JsonResponse({"id": order.pk, "total": order.total}, status=201)

from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path

from shop import views

app_name = "shop"
urlpatterns = [
    path("", views.list_products, name="products"),
    path("products/<int:pk>/", views.show_product, name="product"),
    path("products/<int:pk>/buy/", views.buy_product, name="buy"),
    path("products/<int:pk>/add-to-cart/", views.add_to_cart, name="add_to_cart"),
    path("cart/", views.show_cart, name="cart"),
    path("cart/update/", views.update_cart, name="update_cart"),
    path("cart/remove/", views.remove_from_cart, name="remove_from_cart"),
    path("cart/check-out/", views.check_out_cart, name="check_out"),
    path("orders/", views.list_orders, name="orders"),
    path("orders/<int:pk>/", views.show_order, name="order"),
    path("orders/<int:pk>/pay/", views.pay_order, name="pay"),
    path(
        "orders/<int:pk>/confirm-cancel/",
        views.confirm_action,
        {"action": "cancel"},
        "confirm_cancel",
    ),
    path("orders/<int:pk>/cancel/", views.cancel_order, name="cancel"),
    path(
        "orders/<int:pk>/confirm-refund/",
        views.confirm_action,
        {"action": "refund"},
        "confirm_refund",
    ),
    path("orders/<int:pk>/refund/", views.refund_order, name="refund"),
    path("wallet/", views.show_wallet, name="wallet"),
    path("wallet/top-up/", views.top_up_wallet, name="top_up"),
    path("wallet/transfer/", views.transfer_funds, name="transfer"),
    path("sign-in/", LoginView.as_view(template_name="shop/sign_in.html"), name="sign_in"),
    path("sign-out/", LogoutView.as_view(), name="sign_out"),
]

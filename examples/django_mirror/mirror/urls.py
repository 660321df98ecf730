from django.contrib.auth.views import LoginView
from django.urls import path

from . import views

urlpatterns = [
    path("", views.index, name="index"),
    path("threads/<uuid:root_id>/", views.thread, name="thread"),
    path("login/", LoginView.as_view(), name="login"),
]

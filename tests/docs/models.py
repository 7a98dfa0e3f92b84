"""The models that the documentation examples refer to."""

from django.db import models

from distlock.models import LockableMixin


class Product(LockableMixin, models.Model):
    stock = models.IntegerField()


class Course(LockableMixin, models.Model):
    seats = models.IntegerField()


class Enrolment(models.Model):
    course = models.ForeignKey(Course, models.CASCADE, related_name="enrolments")
    student = models.IntegerField()


class Room(LockableMixin, models.Model):
    pass


class Booking(models.Model):
    room = models.ForeignKey(Room, models.CASCADE, related_name="bookings")
    start = models.DateField()
    end = models.DateField()


class Wallet(LockableMixin, models.Model):
    balance = models.DecimalField(max_digits=12, decimal_places=2)


class Event(models.Model):
    key = models.TextField()


class Order(models.Model):
    product = models.ForeignKey(Product, models.CASCADE)
    customer = models.ForeignKey("auth.User", models.CASCADE, related_name="+", db_constraint=False)

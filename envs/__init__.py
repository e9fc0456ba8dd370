"""Gymnasium environments, text in and text out."""

from gymnasium import register

register("foresay/TextWorld-v0", f"{__name__}.textworld.env:TextWorldEnv")
register("foresay/ALFWorld-v0", f"{__name__}.alfworld.env:ALFWorldEnv")
register("foresay/WebShop-v0", f"{__name__}.webshop.env:WebShopEnv")

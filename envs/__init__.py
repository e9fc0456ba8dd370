"""Gymnasium environments, text in and text out."""

from gymnasium import register

register("foresay/TextWorld-v0", f"{__name__}.textworld.env:TextWorldEnv")
register("foresay/ALFWorld-v0", f"{__name__}.alfworld.env:ALFWorldEnv")
register("foresay/WebShop-v0", f"{__name__}.webshop.env:WebShopEnv")
register("foresay/Search-v0", f"{__name__}.search.env:SearchEnv")
register("foresay/Maths-v0", f"{__name__}.maths.env:MathsEnv")
register("foresay/Tools-v0", f"{__name__}.tools.env:ToolsEnv")

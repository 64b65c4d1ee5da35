"""The page that describes the routes. It loads nothing from the internet."""

from importlib.resources import files

from fastapi import APIRouter
from starlette.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from inferq_gateway.access import ASSETS

router = APIRouter()
assets = StaticFiles(directory=str(files("fastapi_offline") / "static"))

# Without `validatorUrl: null`, the page would send its address to swagger.io.
_PAGE = f"""<!DOCTYPE html>
<meta charset="utf-8">
<title>inferq</title>
<link rel="icon" href="{ASSETS}/favicon.png">
<link rel="stylesheet" href="{ASSETS}/swagger-ui.css">
<div id="routes"></div>
<script src="{ASSETS}/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({{url: "/openapi.json", dom_id: "#routes", deepLinking: true, validatorUrl: null}})</script>
"""


@router.get("/docs")
async def page() -> HTMLResponse:
    return HTMLResponse(_PAGE)

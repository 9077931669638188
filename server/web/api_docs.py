"""The OpenAPI schema as a page. FastAPI's own pages load scripts from elsewhere."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from .rendering import render

router = APIRouter()


@router.get("/docs")
def api_docs(request: Request) -> HTMLResponse:
    schema = request.app.openapi()
    routes = [
        {"method": method.upper(), "path": path, "description": "", "parameters": [], **operation}
        for path, methods in schema["paths"].items()
        for method, operation in methods.items()
    ]
    return render(request, "api.html", routes=routes, models=schema["components"]["schemas"], type_words=_type_words)


def _type_words(schema: Mapping[str, Any]) -> list[str]:
    """Return a type in words, such as ["list of", "Host"]. A model's name stands alone, so that it can be a link."""
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if forms := schema.get("anyOf") or schema.get("oneOf"):
        return [word for form in forms for word in ("or", *_type_words(form))][1:]
    if "enum" in schema:
        return [" | ".join(map(str, schema["enum"]))]
    if "items" in schema:
        return ["list of", *_type_words(schema["items"])]
    return [schema.get("type", "object")]

"""An operator's middleware. It guards every route, reads a header and sets one."""

from starlette.responses import JSONResponse


async def guard(request, call_next):
    if request.headers.get("x-tenant") == "banned" or (
        request.url.path == "/health" and "x-tenant" not in request.headers
    ):
        return JSONResponse({"detail": "Not for you."}, 403, {"x-why": "tenant"})
    if request.url.path == "/own/route":
        return JSONResponse({"query": request.url.query, "body": (await request.body()).decode()}, 201)
    response = await call_next(request)
    response.headers["x-seen"] = f"{request.headers.get('x-tenant')} {request.headers.get('x-api-key')}"
    return response

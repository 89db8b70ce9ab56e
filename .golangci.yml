version: "2"
run:
  build-tags: [failpoints]
linters:
  default: standard
  enable: [errorlint, misspell, nilerr, revive, unconvert, unparam, usestdlibvars, wastedassign]
  exclusions:
    generated: lax
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/torpor-sandbox/torpor]

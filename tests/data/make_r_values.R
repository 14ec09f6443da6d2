# Writes r_values.json: seeded synthetic data, and what R's loess, lowess and lm make of it.
# Needs only base R. From the repository's root:
#
#     Rscript tests/data/make_r_values.R > tests/data/r_values.json

set.seed(1729, kind = "Mersenne-Twister", normal.kind = "Inversion", sample.kind = "Rejection")

# JSON. A named list is an object, a matrix is a list of rows, and I() keeps a vector of
# length one an array.
to_json <- function(value) {
  if (is.null(value)) return("null")
  if (is.list(value)) {
    members <- sprintf('"%s":%s', names(value), vapply(value, to_json, ""))
    return(paste0("{", paste(members, collapse = ",\n"), "}"))
  }
  if (is.matrix(value)) {
    rows <- apply(value, 1, function(row) to_json(I(row)))
    return(paste0("[", paste(rows, collapse = ","), "]"))
  }
  stopifnot(!anyNA(value))
  text <- if (is.character(value)) {
    sprintf('"%s"', value)
  } else if (is.logical(value)) {
    tolower(value)
  } else {
    sprintf("%.17g", value)
  }
  if (length(value) == 1 && !inherits(value, "AsIs")) return(text)
  paste0("[", paste(text, collapse = ","), "]")
}

# Data. Multiples of 1/1024 print briefly and exactly.
coarse <- function(values) round(values * 1024) / 1024

with_outliers <- function(y, count, size) {
  rows <- sample(length(y), count)
  y[rows] <- y[rows] + size * rep_len(c(1, 1, -1), count)
  y
}

tables <- list(
  wave = local({
    t <- coarse(runif(120, 0, 10))
    y <- with_outliers(sin(t) + 0.2 * t + rnorm(120, sd = 0.3), 5, 4)
    data.frame(t, y = coarse(y))
  }),
  tied = local({
    t <- sample(1990:2024, 60, replace = TRUE)
    data.frame(t, y = coarse(50 + 0.02 * (t - 2000)^2 + rnorm(60)))
  }),
  surface = local({
    a <- coarse(runif(120, -2, 2))
    b <- coarse(rnorm(120, 500, 80))
    c <- coarse(rexp(120))
    y <- with_outliers(cos(a) + a * (b - 500) / 100 + sqrt(c) + rnorm(120, sd = 0.25), 4, 5)
    data.frame(a, b, c, y = coarse(y))
  })
)
weights <- coarse(runif(120, 0.25, 4))

outside_1d <- cbind(c(-3, -0.25, 0.5, 2.125, 5, 7.75, 9.5, 10.5, 14))
outside_3d <- rbind(c(0, 500, 1), c(-1.5, 420, 0.25), c(1, 610, 2), c(3, 900, 7), c(-4, 100, -1))

# Cases
describe <- function(data, x, params, query) {
  list(data = data, x = I(x), y = "y", params = params, query = query, rows = NULL)
}

new_rows <- function(data, x, query) {
  if (is.null(query)) tables[[data]][x] else setNames(as.data.frame(query), x)
}

loess_case <- function(data, x, span, degree, iterations = 1, w = NULL, normalize = TRUE,
                       query = NULL) {
  family <- if (iterations > 1) "symmetric" else "gaussian"
  model <- loess(
    reformulate(x, "y"), tables[[data]], weights = w, span = span, degree = degree,
    family = family, normalize = normalize,
    control = loess.control(surface = "direct", statistics = "exact", iterations = iterations)
  )
  points <- new_rows(data, x, query)
  errors <- predict(model, points, se = TRUE)
  params <- list(
    span = span, degree = degree, family = family, normalize = normalize,
    iterations = iterations, weights = w
  )
  results <- list(
    # Not errors$fit, which ignores the prior weights of a symmetric fit.
    fit = predict(model, points), se.fit = errors$se.fit,
    residual.scale = errors$residual.scale, df = errors$df, enp = model$enp,
    one.delta = model$one.delta, two.delta = model$two.delta, trace.hat = model$trace.hat,
    divisor = I(model$divisor)
  )
  if (iterations > 1) results$robust <- model$robust
  c(describe(data, x, params, query), results)
}

lowess_case <- function(data, f, iter) {
  table <- tables[[data]]
  fit <- numeric(nrow(table))
  fit[order(table$t)] <- lowess(table$t, table$y, f = f, iter = iter, delta = 0)$y
  c(describe(data, "t", list(f = f, iter = iter, delta = 0), NULL), list(fit = fit))
}

sandwich_errors <- function(model) {
  root <- if (is.null(model$weights)) 1 else sqrt(model$weights)
  design <- root * model.matrix(model)
  squares <- (root * residuals(model))^2
  leverage <- hatvalues(model)
  influence <- qr.solve(design, diag(nrow(design)))
  inflation <- list(
    HC0 = 1, HC1 = nrow(design) / model$df.residual,
    HC2 = 1 / (1 - leverage), HC3 = 1 / (1 - leverage)^2
  )
  lapply(inflation, function(factor) I(sqrt(drop(influence^2 %*% (factor * squares)))))
}

lm_case <- function(data, x, query, intercept = TRUE, w = NULL, query_weights = NULL) {
  level <- 0.95
  model <- lm(reformulate(x, "y", intercept), tables[[data]], weights = w)
  report <- summary(model)
  column <- function(k) I(report$coefficients[, k])
  f <- report$fstatistic
  points <- new_rows(data, x, query)
  errors <- predict(model, points, se.fit = TRUE)
  interval <- function(kind) {
    point_weights <- if (is.null(query_weights)) 1 else query_weights
    predict(model, points, interval = kind, level = level, weights = point_weights)[, -1]
  }
  params <- list(intercept = intercept, level = level, weights = w, query_weights = query_weights)
  results <- list(
    coef = column(1), stderr = column(2), t = column(3), p = column(4),
    confint = confint(model, level = level), sigma = report$sigma,
    df.residual = model$df.residual, r.squared = report$r.squared,
    adj.r.squared = report$adj.r.squared, F = f[[1]], F.df = f[2:3],
    F.p = pf(f[[1]], f[[2]], f[[3]], lower.tail = FALSE),
    logLik = as.numeric(logLik(model)), AIC = AIC(model), BIC = BIC(model),
    fit = errors$fit, se.fit = errors$se.fit,
    confidence = interval("confidence"), prediction = interval("prediction")
  )
  c(describe(data, x, params, query), results, sandwich_errors(model))
}

# A warning would mean that R fell back on something other than the plain local fit.
options(warn = 2)
ab <- c("a", "b")
abc <- c("a", "b", "c")
cases <- list(
  loess_wave_default = loess_case("wave", "t", 0.75, 2),
  loess_wave_deg0 = loess_case("wave", "t", 0.2, 0),
  loess_wave_outside_weights = loess_case("wave", "t", 0.3, 1, w = weights, query = outside_1d),
  loess_wave_symmetric = loess_case("wave", "t", 0.3, 1, iterations = 4),
  loess_wave_symmetric_weights = loess_case("wave", "t", 0.4, 2, iterations = 3, w = weights),
  loess_tied_span1.5 = loess_case("tied", "t", 1.5, 2),
  loess_surface_2d_symmetric = loess_case("surface", ab, 0.5, 2, iterations = 4),
  loess_surface_2d_outside = loess_case("surface", ab, 0.4, 2, query = outside_3d[, 1:2]),
  loess_surface_3d_raw = loess_case("surface", abc, 0.5, 1, normalize = FALSE),
  loess_surface_3d_span2_weights =
    loess_case("surface", abc, 2, 1, w = weights, query = outside_3d),
  lowess_tied_iter0 = lowess_case("tied", 0.4, 0),
  lowess_wave_iter3 = lowess_case("wave", 0.25, 3),
  lm_tied_plain = lm_case("tied", "t", cbind(c(1980, 2005.5, 2030))),
  lm_surface_weights =
    lm_case("surface", abc, outside_3d, w = weights, query_weights = c(1, 2, 0.5, 4, 0.25)),
  lm_surface_no_intercept = lm_case("surface", abc, outside_3d, intercept = FALSE)
)

cat(to_json(list(version = R.version.string, tables = tables, cases = cases)), "\n", sep = "")

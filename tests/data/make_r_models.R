# R's answers for each loss, on seeded data. It needs MASS, quantreg, sandwich and jsonlite.
# Rscript tests/data/make_r_models.R > tests/data/r_models.json

set.seed(1)
n <- 60
X <- round(cbind(runif(n, 0, 4), rnorm(n)), 3)
w <- sample(1:4, n, replace = TRUE)
exposure <- round(runif(n, 0, 2), 2)
eta <- sin(X[, 1]) + 0.3 * X[, 2]
query <- round(cbind(c(0.2, 1.5, 3.1), c(-1, 0, 1)), 3)
exact <- glm.control(epsilon = 1e-14, maxit = 200)
noisy <- round(2 * eta + rt(n, 2), 3)
responses <- list(
  binomial = rbinom(n, w, plogis(eta)) / w,
  poisson = rpois(n, exp(eta + exposure)),
  gamma = round(rgamma(n, 3) * exp(eta), 3)
)
families <- list(binomial = binomial(), poisson = poisson(), gamma = Gamma("log"))
cases <- list()

for (name in names(families)) {
  y <- responses[[name]]
  o <- if (name == "poisson") exposure
  fit <- glm(y ~ X, families[[name]], weights = w, offset = o, control = exact)
  for (again in 1:30) fit <- update(fit, start = coef(fit))
  table <- summary(fit)
  rows <- cbind(1, query)
  link <- drop(rows %*% coef(fit)) + if (is.null(o)) 0 else 1:3
  cases[[paste0("glm_", name)]] <- list(
    X = X, y = y, weights = w, offset = o, params = list(family = name),
    query = query, query_offset = if (!is.null(o)) 1:3,
    coef = coef(fit), se = table$coefficients[, 2], p_value = table$coefficients[, 4],
    se_hc0 = sqrt(diag(sandwich::vcovHC(fit, "HC0"))),
    se_hc3 = sqrt(diag(sandwich::vcovHC(fit, "HC3"))),
    deviance = fit$deviance, null_deviance = fit$null.deviance, df_residual = fit$df.residual,
    loglik = c(logLik(fit)), aic = AIC(fit), dispersion = table$dispersion,
    fit = families[[name]]$linkinv(link), fit_link = link,
    se_link = sqrt(rowSums(rows %*% vcov(fit) * rows))
  )
}

huber <- MASS::rlm(cbind(1, X), noisy, w, acc = 1e-14, maxit = 500)
bisquare <- MASS::rlm(
  cbind(1, X), noisy, w, init = coef(huber), psi = MASS::psi.bisquare, acc = 1e-14, maxit = 500
)
for (each in list(list(huber, "huber", 1.345), list(bisquare, "bisquare", 4.685))) {
  fit <- each[[1]]
  cases[[paste0("huber_", each[[2]])]] <- list(
    X = X, y = noisy, weights = w, params = list(psi = each[[2]], k = each[[3]]),
    coef = coef(fit), scale = fit$s, se = summary(fit)$coefficients[, 2]
  )
}

fit <- quantreg::rq(noisy ~ X, tau = 0.8, weights = w)
r <- noisy - drop(cbind(1, X) %*% coef(fit))
cases$quantile_weighted <- list(
  X = X, y = noisy, weights = w, params = list(tau = 0.8), coef = coef(fit),
  objective = sum(w * r * (0.8 - (r < 0))), se_ker = summary(fit, se = "ker")$coefficients[, 2]
)

# A local fit is one weighted fit for each query, with the polynomial centred there.
x <- X[, 1]
around <- function(point, solve) {
  distance <- abs(x - point)
  solve(x - point, pmax(1 - (distance / sort(distance)[36])^3, 0)^3)
}
settings <- list(span = 0.6, degree = 2, normalize = FALSE)
y <- responses$poisson
local <- sapply(query[, 1], around, function(t, k) {
  fit <- glm(y ~ t + I(t^2), poisson(), weights = k, offset = exposure, control = exact)
  Z <- model.matrix(fit)
  bread <- solve(crossprod(Z, k * fitted(fit) * Z))
  c(coef(fit)[1], sqrt((bread %*% crossprod(Z, k^2 * fitted(fit) * Z) %*% bread)[1, 1]))
})
cases$local_poisson <- list(
  X = cbind(x), y = y, weights = NULL, offset = exposure, query = query[, 1, drop = FALSE],
  params = c(settings, family = "poisson"),
  fit = exp(local[1, ]), fit_link = local[1, ], se_link_model = local[2, ]
)
cases$local_quantile <- list(
  X = cbind(x), y = noisy, weights = NULL, query = query[, 1, drop = FALSE],
  params = c(settings, tau = 0.8), fit_link = NULL,
  fit = sapply(query[, 1], around, function(t, k) {
    coef(quantreg::rq(noisy ~ t + I(t^2), tau = 0.8, weights = k))[1]
  })
)

lines <- sapply(cases, jsonlite::toJSON, auto_unbox = TRUE, digits = NA, null = "null")
cat("{\n", paste0('"', names(cases), '": ', lines, collapse = ",\n"), "\n}\n", sep = "")

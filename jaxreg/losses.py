"""The losses that `loss=` takes. Each is a JAX function of (eta, y), where eta is the fitted value.

"squared", "logistic", "poisson" and "gamma" name the first four. The last three are R's `glm`
with logit, log and log links.
"""

from jaxreg._frontend.losses import Loss
from jaxreg._optim.losses import Bisquare, Gamma, Huber, Logistic, Poisson, Quantile, squared

__all__ = ["Bisquare", "Huber", "Loss", "Quantile", "gamma", "logistic", "poisson", "squared"]

logistic, poisson, gamma = Logistic(), Poisson(), Gamma()

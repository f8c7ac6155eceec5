# Usage: Rscript network_bnlearn.R structural.em|hc TRAIN.csv TEST.csv SEED
# Prints the CPU seconds of the search alone, the mean test log likelihood and the edges.
suppressMessages(library(bnlearn))
arguments <- commandArgs(trailingOnly = TRUE)
train <- read.csv(arguments[2], colClasses = "factor", na.strings = "", check.names = FALSE)
test <- read.csv(arguments[3], colClasses = "character", check.names = FALSE)
for (name in names(train)) test[[name]] <- factor(test[[name]], levels(train[[name]]))
set.seed(as.integer(arguments[4]))

if (arguments[1] == "structural.em") {
  # With the default maximum likelihood tables it stops on alarm and insurance, at a row that it
  # finds impossible.
  seconds <- system.time(
    found <- structural.em(train, fit = "bayes", return.all = TRUE)
  )[["user.self"]]
} else {
  invisible(hc(train[, 1:3]))  # Loads the code.
  seconds <- system.time(found <- list(dag = hc(train), imputed = train))[["user.self"]]
}
# Maximum likelihood tables would give some test rows probability zero.
fitted <- bn.fit(found$dag, found$imputed, method = "bayes", iss = 1)
edges <- arcs(found$dag)
cat(seconds, format(logLik(fitted, test) / nrow(test), digits = 10),
    paste(edges[, 1], edges[, 2], sep = ">", collapse = " "), sep = "\n")

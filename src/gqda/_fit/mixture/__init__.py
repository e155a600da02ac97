"""method="mixture": auto's covariances for the components of each class, on warped columns.

Read the modules in this order:

    pipeline    the steps of the fit
    warps       the asinh transform of each column
    kmeans      the clustering of one class's rows
    components  a training set whose classes are the clusters, so that auto can fit them
    validation  the scores of held-out rows, summed over each class's components
    selection   whether the warp, and each doubling of the components, lowers the loss
    rule        the selected model as a `Mixture`
"""

# Downloaded, unless data.path names an IDX folder, an .npz file or an image folder.
source: mnist

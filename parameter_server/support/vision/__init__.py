"""Read images from IDX files, class folders or a download, and build small models for them.

Training and prediction decode a file in the same way. Importing torchvision takes seconds, so
only the functions that need it do.
"""

from .image_data import ImageData
from .image_files import as_seen, read_image
from .image_predictions import classify_images
from .images import add_data_arguments, add_image_arguments, load_images
from .models import MODELS, build_model, build_optimizer, set_learning_rate
from .pictures import Pictures, read_picture
from .pretrained import load_pretrained
from .scoring import as_scores, score

"""`pflash kl`: how far a setting moves a model's predictions."""

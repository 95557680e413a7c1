import json

import engine
import torch

x = torch.ones(1 << 20).cuda()
results = [engine.run_accumulate(x), engine.run_apply(x[:16]), engine.run_double_tiles(x[:1024].view(32, 32).clone())]
print(json.dumps([result.unique().tolist() for result in results] + [engine.run_which_arch().tolist()]))

"""Arguments, a main(), a train() for each epoch, a loader with workers, and accuracy from the outputs."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(net, device, loader, opt, criterion):
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device)
        opt.zero_grad()
        scores = net(images)
        loss = criterion(scores, labels)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        opt.step()
        print("figures", loss.item(), norm.item(), (scores.argmax(1) == labels).sum().item())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(0)
    on_gpu = torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator() if on_gpu else torch.device("cpu")
    data = TensorDataset(torch.randn(3 * args.rows, 32), torch.randint(5, (3 * args.rows,)))
    loader = DataLoader(data, batch_size=args.rows, num_workers=args.workers, pin_memory=on_gpu)
    layers = [nn.Sequential(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 32)) for _ in range(3)]
    model = nn.Sequential(*layers, nn.Linear(32, 5)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loss_fn = nn.CrossEntropyLoss()
    for _ in range(2):
        train(model, device, loader, optimizer, loss_fn)
        scheduler.step()


if __name__ == "__main__":
    main()

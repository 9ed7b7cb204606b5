// The experiment of check.py on ns-3's IEEE 802.15.4 PHY and MAC. Prints each loop's mean squared state.
#include <ns3/core-module.h>
#include <ns3/lr-wpan-module.h>
#include <ns3/mobility-module.h>
#include <ns3/network-module.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <map>
#include <random>
#include <utility>

using namespace ns3;

namespace {

constexpr double A = 1.2, GAIN = 0.79352812, PERIOD_MS = 10, DRIFT_MS = 0.1, CLIP = 1e5;
constexpr double WARMUP_MS = 2000, ANSWER_MS = 1, REPORT_EVERY_MS = 250, ROOM_M = 10;
constexpr int SAMPLE_BYTES = 28, REPORT_BYTES = 26, WRAPPING_BYTES = 9, DONE_BYTES = 8, BACKLOG_BYTES = 512;

int loops, retries, baud, gap, seed;
double level, seconds;
std::mt19937 draws;

double now_ms() { return Simulator::Now().GetSeconds() * 1000; }

void at(double ms, std::function<void()> action)
{
    auto call = +[](std::function<void()> f) { f(); };
    Simulator::Schedule(NanoSeconds(std::max(0.0, ms - now_ms()) * 1e6), call, action);
}

// One direction of a serial line.
struct Line {
    double idle_ms = 0;
    double backlog_bytes() const { return std::max(0.0, idle_ms - now_ms()) * baud / 1e4; }
    double carry(double from_ms, int bytes) { return idle_ms = std::max(idle_ms, from_ms) + bytes * 1e4 / baud; }
};

struct Radio {
    Ptr<LrWpanNetDevice> device;
    Line in, out;
};

struct Loop {
    double x = 0, estimate = 0, squares = 0, reported_ms = -REPORT_EVERY_MS;
    int scored = 0, newest = -1, sent = -9;
    bool in_radio = false, waiting = false;
    std::vector<double> states{0}, inputs;
};

std::deque<Radio> radios;  // the receiver's is the last
std::deque<Loop> plants;

Mac16Address address(int node)
{
    uint8_t bytes[] = {0, uint8_t(node + 1)};
    Mac16Address made;
    made.CopyFrom(bytes);
    return made;
}

void send(int from, int to, int bytes, double from_ms, int step)
{
    at(radios[from].in.carry(from_ms, bytes + WRAPPING_BYTES), [=] {
        std::vector<int> words(bytes);
        words[0] = from;
        words[1] = step;
        McpsDataRequestParams request;
        request.m_srcAddrMode = request.m_dstAddrMode = SHORT_ADDR;
        request.m_dstAddr = address(to);
        request.m_txOptions = retries ? TX_OPTION_ACK : TX_OPTION_NONE;
        radios[from].device->GetMac()->McpsDataRequest(request, Create<Packet>((uint8_t *)words.data(), bytes));
    });
}

void offer(int node)
{
    Loop &loop = plants[node];
    if (loop.waiting && !loop.in_radio) {
        loop.waiting = false;
        loop.in_radio = true;
        send(node, loops, SAMPLE_BYTES, now_ms(), loop.sent = loop.inputs.size());
    }
}

void tick(int node)
{
    Loop &loop = plants[node];
    double u = -GAIN * loop.estimate;
    loop.x = std::clamp(A * loop.x + u + std::normal_distribution<>()(draws), -CLIP, CLIP);
    loop.estimate = A * loop.estimate + u;
    loop.inputs.push_back(u);
    loop.states.push_back(loop.x);
    if (now_ms() > WARMUP_MS) {
        loop.squares += loop.x * loop.x;
        loop.scored++;
    }
    loop.waiting |= std::abs(loop.x) > level && int(loop.inputs.size()) - loop.sent >= gap;
    offer(node);
    at(now_ms() + PERIOD_MS + DRIFT_MS * std::exponential_distribution<>()(draws), [=] { tick(node); });
}

void deliver(int node, int step)
{
    Loop &loop = plants[node];
    if (step <= loop.newest)
        return;
    loop.newest = step;
    loop.estimate = loop.states[step];
    for (size_t k = step; k < loop.inputs.size(); k++)
        loop.estimate = A * loop.estimate + loop.inputs[k];
    if (now_ms() - loop.reported_ms >= REPORT_EVERY_MS) {
        loop.reported_ms = now_ms();
        send(loops, node, REPORT_BYTES, now_ms() + ANSWER_MS, 0);
    }
}

void on_done(int node, McpsDataConfirmParams)
{
    at(radios[node].out.carry(now_ms(), DONE_BYTES), [=] {
        if (node < loops) {
            plants[node].in_radio = false;
            offer(node);
        }
    });
}

void on_frame(int node, McpsDataIndicationParams, Ptr<Packet> packet)
{
    static std::map<int, int> last_step;  // the firmware filters a retry's copy out
    int words[2], bytes = packet->GetSize() + WRAPPING_BYTES;
    packet->CopyData((uint8_t *)words, sizeof words);
    Line &line = radios[node].out;
    if (node == loops && std::exchange(last_step[words[0]], words[1]) == words[1])
        return;
    if (line.backlog_bytes() + bytes > BACKLOG_BYTES)
        return;
    double written_ms = line.carry(now_ms(), bytes);
    if (node == loops)
        at(written_ms, [from = words[0], step = words[1]] { deliver(from, step); });
}

}  // namespace

int main(int, char **argv)
{
    loops = atoi(argv[1]), retries = atoi(argv[2]), baud = atoi(argv[3]);
    level = atof(argv[4]), gap = atoi(argv[5]), seconds = atof(argv[6]), seed = atoi(argv[7]);
    RngSeedManager::SetRun(seed);
    draws.seed(seed);
    std::uniform_real_distribution<> uniform;

    NodeContainer nodes(loops + 1);
    LrWpanHelper helper;
    NetDeviceContainer devices = helper.Install(nodes);
    radios.resize(loops + 1);
    plants.resize(loops);
    for (int node = 0; node <= loops; node++) {
        auto device = radios[node].device = DynamicCast<LrWpanNetDevice>(devices.Get(node));
        auto place = CreateObject<ConstantPositionMobilityModel>();
        place->SetPosition({ROOM_M * uniform(draws), ROOM_M * uniform(draws), 0});
        device->GetPhy()->SetMobility(place);
        device->SetAddress(address(node));
        device->GetMac()->SetMacMaxFrameRetries(retries);
        device->GetMac()->SetTxQMaxSize(16);
        device->GetMac()->SetMcpsDataConfirmCallback(MakeBoundCallback(on_done, node));
        device->GetMac()->SetMcpsDataIndicationCallback(MakeBoundCallback(on_frame, node));
        if (node < loops)
            at(PERIOD_MS * (1 + uniform(draws)), [=] { tick(node); });
    }
    Simulator::Stop(Seconds(seconds));
    Simulator::Run();
    for (const Loop &loop : plants)
        std::cout << loop.squares / loop.scored << "\n";
    Simulator::Destroy();
}
